"""The number of samples in a batch that Treadle did not stack itself."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, default_collate

import treadle
import treadle.torch
from treadle import Batches, Counted, Stream

z = torch.zeros


def counted(data):
    seen = []
    run = treadle.Run(seen.append, Batches([0], 1), sinks=[])
    return run.evaluate(data)["test/samples"], seen


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


RAGGED = [z(3, 4 + n, 4) for n in range(5)]
BOXES = [{"boxes": z(n, 4), "labels": z(n)} for n in range(5)]
FIVE = {
    "an array": z(5, 2),
    "fields in a list": [z(5, 2), z(5, 1)],
    "ragged images and labels": (RAGGED, z(5)),
    "ragged images": RAGGED,
    "a detector's": (tuple(RAGGED), tuple(BOXES)),
    "a detector's, of one size": ([z(3, 4, 4)] * 5, [{"boxes": z(3, 4)}] * 5),
    "ragged sequences": [z(n + 1) for n in range(5)],
    "lists of tokens": {"ids": [[1, 2]] * 5},
    "texts": ["a"] * 5,
    "two views": ([z(5, 2), z(5, 2)], z(5)),
    "two views alone": {"views": [z(5, 2), z(5, 2)]},
    "a row for all": {"ids": z(5, 7), "positions": z(1, 7), "task": "a", "size": (2, 2)},
    "a dataclass": Pair(z(5, 2), z(5)),
    "an object": SimpleNamespace(x=z(5, 2), y=z(5)),
    "a packed sequence": (pack_sequence([z(2)] * 5), z(5)),
    "graphs that say": SimpleNamespace(x=z(40, 2), edge_index=z(2, 70), num_graphs=5),
    "graphs": {"x": z(10, 2), "edge_index": z(2, 70), "batch": torch.arange(10) // 2},
    "told": Counted((z(7, 5), z(5)), 5),
}


@pytest.mark.parametrize("batch", FIVE.values(), ids=list(FIVE))
def test_a_ready_made_batch_counts_its_samples(batch):
    assert counted(Batches([batch], None))[0] == 5


@pytest.mark.parametrize(
    "source",
    [
        lambda batches: Batches(batches, None),
        lambda batches: Stream(batches, batch_size=None),
        lambda batches: DataLoader(batches, batch_size=None),
    ],
    ids=["Batches", "Stream", "DataLoader"],
)
def test_shapes_that_do_not_tell_are_refused_until_the_count_is_given(source):
    time_first = (z(7, 5), z(5))
    with pytest.raises(treadle.UsageError, match=r"\(7, 5\), \(5,\).*Counted\(batch, samples\)"):
        counted(source([time_first]))
    samples, (batch,) = counted(source([Counted(time_first, 5)]))
    assert samples == 5 and batch[0].shape == (7, 5)
    with pytest.raises(treadle.UsageError, match="whole number"):
        counted(source([Counted(time_first, 2.5)]))


SEQUENCES = [torch.arange(1, 1 + n) for n in (2, 9, 3, 4)]
COLLATES = {
    "drops None": ([1, None, 2, None], lambda rows: np.array([*filter(None, rows)]), 2),
    "drops (None, label)": (
        [(1, 0), (None, 1), (2, 0), (3, 1)],
        lambda rows: default_collate([row for row in rows if row[0] is not None]),
        3,
    ),
    "drops the long": (
        SEQUENCES,
        lambda rows: pad_sequence([row for row in rows if len(row) < 5], batch_first=True),
        3,
    ),
    "drops None and packs": ([z(2), None, z(3), z(1)], lambda r: z(1, 6), 3),
    "replaces None": ([1, None, 2, None], lambda rows: np.array([row or 1 for row in rows]), 4),
    "packs": (SEQUENCES, lambda rows: torch.cat(rows).view(2, 9), 4),
    "pairs": ([1, 2, 3, 4], lambda rows: (np.array(rows[::2]), np.array(rows[1::2])), 4),
    "puts time first": ([z(2)] * 4, pad_sequence, 4),
    "says": ([1, 2, 3, 4], lambda rows: Counted(z(9), 1), 1),
}


@pytest.mark.parametrize(("items", "collate", "kept"), COLLATES.values(), ids=list(COLLATES))
def test_only_what_a_collate_dropped_is_left_out(items, collate, kept):
    assert counted(Batches(items, 4, collate=collate))[0] == kept
    assert counted(Stream(items, batch_size=4, collate=collate))[0] == kept


def test_a_batch_of_which_nothing_is_left_counts_for_nothing():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    keep = lambda rows: torch.tensor([row for row in rows if row is not None]).view(-1, 1)  # noqa: E731
    data = Batches([None, None, 3.0, None], 2, shuffle=False, collate=keep)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    learner = treadle.torch.Learner(model, optimizer, lambda model, x: model(x).mean())
    run = treadle.Run(learner, data, sinks=[])
    assert run.evaluate(data)["test/loss"] == 3
    run.fit(epochs=1)
    assert (model.weight.item(), run.totals["samples"]) == (1 - 3, 1)
