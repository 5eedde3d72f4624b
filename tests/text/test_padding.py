import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle
import treadle.torch
from treadle.text import pad, truncate

KINDS = [list, tuple, bytes, np.array, functools.partial(np.array, dtype=np.uint8), torch.tensor]


@pytest.mark.parametrize("kind", KINDS)
def test_sequences_are_padded_on_either_side_as_int64(kind):
    sequences = [kind([1, 2, 3]), kind([4]), kind([])]
    right, left = pad(sequences, -100), pad(sequences, 9, side="left")
    assert right.tolist() == [[1, 2, 3], [4, -100, -100], [-100, -100, -100]]
    assert left.tolist() == [[1, 2, 3], [9, 9, 4], [9, 9, 9]]
    assert right.dtype == left.dtype == np.int64


@pytest.mark.parametrize(("longest", "width"), [(0, 0), (1, 8), (8, 8), (9, 16)])
def test_the_width_is_rounded_up_to_a_multiple(longest, width):
    assert pad([[1] * longest, []], multiple_of=8).shape == (2, width)


def test_features_keep_their_type_and_later_axes():
    batch = pad([np.ones((2, 3), np.float16), np.ones((1, 3), np.float16), []], -np.inf)
    assert (batch.shape, batch.dtype) == ((3, 2, 3), np.float16)
    assert batch[:, :, 0].tolist() == [[1, 1], [1, -np.inf], [-np.inf, -np.inf]]
    assert pad([[0.5], [1, 2]]).dtype == np.float32
    assert pad([np.array([0.5])]).dtype == np.float64
    assert pad([[True], [True, True]], False).dtype == bool


@given(st.lists(st.lists(st.integers(0, 2**62), max_size=9), min_size=1, max_size=5))
def test_padding_only_adds_the_value(sequences):
    width = max(map(len, sequences))
    assert pad(sequences, -1).tolist() == [s + [-1] * (width - len(s)) for s in sequences]
    left = [[-1] * (width - len(s)) + s for s in sequences]
    assert pad(sequences, -1, side="left").tolist() == left


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_pad_is_a_collator(kind):
    seen = []

    def loss_fn(model, batch):
        seen.append(batch)
        return model(batch).mean()

    model = torch.nn.Embedding(10, 2)
    learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters()), loss_fn)
    collate = functools.partial(pad, value=9)
    data = treadle.Batches([kind([1]), kind([2, 3])], 2, shuffle=False, collate=collate)
    treadle.Run(learner, data, sinks=[]).train(1)
    torch.testing.assert_close(seen, [torch.tensor([[1, 9], [2, 3]])])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("length", "without_tail", "without_head"),
    [(0, [], []), (2, [1, 2], [2, 3]), (3, [1, 2, 3], [1, 2, 3]), (4, [1, 2, 3], [1, 2, 3])],
)
def test_truncating_removes_the_named_end(kind, length, without_tail, without_head):
    sequence = kind([1, 2, 3])
    assert list(truncate(sequence, length)) == without_tail
    assert list(truncate(sequence, length, cut="head")) == without_head
    assert type(truncate(sequence, length)) is type(sequence)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pad([]), "nothing to pad"),
        (lambda: pad([[1]], side="top"), "'left' or 'right', not 'top'"),
        (lambda: pad([[1]], multiple_of=0), "multiple_of"),
        (lambda: pad([[1]], None), "not None. If the tokenizer has no padding token"),
        (lambda: pad([[1]], 0.5), "cannot be padded with 0.5"),
        (lambda: pad([[1], "text"]), "Sample 1 .* a str"),
        (lambda: pad([1, 2]), "Sample 0"),
        (lambda: pad([{"input_ids": [1]}]), "a dict .* each field"),
        (lambda: pad([([1], [2, 3])]), "a tuple .* each field"),
        (lambda: pad([np.ones((1, 2)), np.ones((1, 3))]), r"\(2,\), \(3,\)"),
        (lambda: truncate([1], -1), "length .* not -1"),
        (lambda: truncate([1], 1, cut="left"), "'head' or 'tail'"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(treadle.UsageError, match=message):
        call()
