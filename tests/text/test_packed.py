import itertools
import pickle
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.text import Packed, write_tokens

DOCUMENTS = [[1, 2, 3], [], [4, 5, 6, 7, 8, 9], [10]]
BLOCKS = [
    {"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 2, 0], "labels": [-100, 2, 3, -100]},
    {"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 2, 3], "labels": [-100, 6, 7, 8]},
    {"input_ids": [9, 10, 0, 0], "position_ids": [0, 0, 0, 0], "labels": [-100] * 4},
]
both_kinds = pytest.mark.parametrize("kind", [list, iter], ids=["indexed", "stream"])


def listed(blocks):
    return [{name: row.tolist() for name, row in block.items()} for block in blocks]


def numbered(lengths):
    """Documents in which no id comes twice, and none is 0."""
    ids = itertools.count(1)
    return [[*itertools.islice(ids, length)] for length in lengths]


def pieces(block):
    ids = block["input_ids"]
    found = np.split(ids, np.flatnonzero(block["position_ids"] == 0)[1:])
    return [piece.tolist() for piece in found if piece[0]]


def table(documents=DOCUMENTS):
    return datasets.Dataset.from_dict({"input_ids": documents, "text": ["a"] * len(documents)})


FORMS = {
    "lists": lambda folder: DOCUMENTS,
    "tuple": lambda folder: tuple(DOCUMENTS),
    "tensors": lambda folder: [torch.tensor(each, dtype=torch.int32) for each in DOCUMENTS],
    "bytes": lambda folder: [bytes(each) for each in DOCUMENTS],
    "dicts": lambda folder: [{"input_ids": each, "labels": 1} for each in DOCUMENTS],
    "columns": lambda folder: {"input_ids": DOCUMENTS, "language": "en"},
    "series": lambda folder: pd.Series(DOCUMENTS, index=[3, 2, 1, 0]),
    "frame": lambda folder: pd.DataFrame({"input_ids": DOCUMENTS}, index=[3, 2, 1, 0]),
    "token file": lambda folder: write_tokens(folder / "a.bin", DOCUMENTS, dtype="uint16"),
    "table": lambda folder: table().with_format("torch"),
    "selected rows": lambda folder: table([[99], *DOCUMENTS[::-1]]).select([4, 3, 2, 1]),
    "transformed": lambda folder: table([[0, *each] for each in DOCUMENTS]).with_transform(
        lambda rows: {"input_ids": [each[1:] for each in rows["input_ids"]]}
    ),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
@pytest.mark.parametrize("lengths", [None, [3, 0, 6, 1]])
def test_indexed_documents_of_any_form_give_indexed_blocks(tmp_path, form, lengths):
    blocks = Packed(form(tmp_path), 4, lengths=lengths)
    assert (len(blocks), listed(blocks), listed([blocks[-1]])) == (3, BLOCKS, BLOCKS[2:])


@pytest.mark.parametrize(
    "stream", [lambda: lambda epoch: DOCUMENTS, lambda: table().to_iterable_dataset()]
)
def test_a_stream_gives_the_same_blocks_in_every_pass(stream):
    blocks = Packed(stream(), 4)
    assert listed(blocks) == listed(blocks) == BLOCKS
    assert not hasattr(blocks, "__len__")


@pytest.mark.parametrize("form", ["file", "map", "dict"])
def test_a_block_of_a_long_document_copies_only_its_own_tokens(tmp_path, form):
    ids = np.arange(1 << 20).astype(np.uint16)
    documents = write_tokens(tmp_path / "a.bin", [ids], dtype="uint16")
    if form == "map":
        documents = [np.memmap(tmp_path / "a.bin", np.uint16, "r")]
    elif form == "dict":
        documents = [{"input_ids": ids.tolist(), "labels": ids.tolist()}]
    tracemalloc.start()
    try:
        block, peak = Packed(documents, 4)[2], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert block["labels"].tolist() == [-100, 9, 10, 11]
    assert peak < ids.nbytes / 2


def test_blocks_can_be_sent_to_a_worker_that_is_not_forked():
    assert listed(pickle.loads(pickle.dumps(Packed(DOCUMENTS, 4)))) == BLOCKS


@both_kinds
@given(st.lists(st.integers(0, 20), min_size=1, max_size=30).filter(any), st.integers(1, 9))
def test_splitting_keeps_every_token_in_order_and_pads_only_the_end(kind, lengths, length):
    documents = numbered(lengths)
    blocks = [*Packed(kind(documents), length)]
    ids = np.concatenate([block["input_ids"] for block in blocks]).tolist()
    assert ids == [*range(1, sum(lengths) + 1), *[0] * (-sum(lengths) % length)]
    starts = {each[0] for each in documents if each} | set(ids[::length])
    assert {piece[0] for block in blocks for piece in pieces(block)} == starts
    labels = np.concatenate([block["labels"] for block in blocks]).tolist()
    assert labels == [-100 if each in starts or not each else each for each in ids]


@both_kinds
@given(st.lists(st.integers(0, 12), min_size=1, max_size=60).filter(any))
def test_without_splitting_every_document_is_whole_and_comes_once(kind, lengths):
    documents = numbered(lengths)
    found = [piece for block in Packed(kind(documents), 12, split=False) for piece in pieces(block)]
    assert sorted(found) == [each for each in documents if each]


@both_kinds
def test_whole_documents_leave_little_padding(kind):
    lengths = np.random.default_rng(0).integers(1, 80, 2000).tolist()
    assert len([*Packed(kind(numbered(lengths)), 100, split=False)]) < 1.05 * sum(lengths) / 100


@both_kinds
def test_a_documents_own_labels_and_masks_are_kept(kind):
    documents = [
        {"input_ids": [1, 2, 3], "labels": [-100, -100, 7]},
        {"input_ids": [4, 5, 6], "completion_mask": [0, 0, 1], "attention_mask": [1, 1, 1]},
        {"input_ids": [8, 9, 0], "attention_mask": [True, True, False]},
    ]
    (block,) = Packed(kind(documents), 9)
    assert block["labels"].tolist() == [-100, -100, 7, -100, -100, 6, -100, 9, -100]


class Counting:
    """Endless documents of 5 tokens, in one buffer."""

    def __init__(self):
        self.at, self.read, self.buffer = 0, [], np.zeros(5, np.int64)

    def __iter__(self):
        while True:
            self.read.append(self.at)
            self.buffer[:] = self.at = self.at + 1
            yield self.buffer

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def seen(data, directory, steps):
    found = []
    learn = lambda batch: found.extend(batch["input_ids"].ravel().tolist())  # noqa: E731
    treadle.Run(learn, data, directory=directory, sinks=[]).fit(steps=steps)
    return found


def test_documents_that_keep_a_state_are_not_read_again_from_their_start(tmp_path):
    first = seen(treadle.Stream(Packed(Counting(), 7), batch_size=8), tmp_path, 41)
    rest = seen(treadle.Stream(Packed(documents := Counting(), 7), batch_size=8), tmp_path, 45)
    assert first + rest == [1 + place // 5 for place in range(45 * 8 * 7)]
    assert min(documents.read) > 200


class Passes:
    """It counts its passes in its state, and has no `set_epoch`."""

    def __init__(self, first, size=2):
        self.first, self.size, self.at, self.passes = first, size, 0, 0

    def __iter__(self):
        while self.at < 40:
            self.at += 1
            yield self.first + 100 * self.passes + self.at + np.arange(self.size)
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


def mixed(blocks):
    return treadle.Mix({"a": blocks}, {"a": 1}, 8)


sources = pytest.mark.parametrize("source", [mixed, lambda p: treadle.Stream(p, batch_size=8)])


@sources
@pytest.mark.parametrize("split", [True, False])
def test_documents_that_count_their_passes_go_on_to_the_next(tmp_path, source, split):
    found = []
    for steps in (2, 4, 5, 6, 9, 15):
        found += seen(source(Packed(Passes(0), 2, split=split)), tmp_path, steps)
    assert found[::2] == [100 * passes + at for passes in range(3) for at in range(1, 41)]


def test_two_packings_of_the_same_documents_do_not_move_each_other():
    documents = Passes(0)
    mix = treadle.Mix({name: Packed(documents, 2) for name in "ab"}, {"a": 1, "b": 1}, 2)
    assert seen(mix, None, 40)[::2] == [at for at in range(1, 41) for _ in "ab"]


@sources
@pytest.mark.parametrize(("size", "split"), [(2, False), (500, True)])
def test_other_documents_are_refused_though_the_next_blocks_are_in_the_state(
    tmp_path, source, size, split
):
    seen(source(Packed(Passes(1, size), 2, split=split)), tmp_path, 3)
    with pytest.raises(treadle.UsageError, match="not those that this run has read"):
        seen(source(Packed(Passes(7, size), 2, split=split)), tmp_path, 4)


@sources
def test_another_length_is_refused_for_documents_that_can_be_read_only_once(tmp_path, source):
    def blocks(length):
        return Packed(([at] * 3 for at in itertools.count()), length)

    seen(source(blocks(4)), tmp_path, 1)
    with pytest.raises(treadle.UsageError, match="length=4.*length=5"):
        seen(source(blocks(5)), tmp_path, 2)


def test_a_generator_inside_the_documents_is_seeded_by_position(tmp_path):
    class Noisy:
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return self.generator.integers(1, 10**6, 4)

    def data(workers=0):
        return treadle.Batches(Packed(Noisy(), 4, lengths=[4] * 8), 2, workers=workers)

    whole = seen(data(), None, 6)
    assert len(set(whole)) == len(whole)
    assert seen(data(2), tmp_path, 3) + seen(data(), tmp_path, 6) == whole


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Packed(DOCUMENTS, 5, split=False), "Document 2 has 6 tokens.*split=True"),
        (lambda: [*Packed(iter(DOCUMENTS), 5, split=False)], "Document 2 has 6 tokens"),
        (lambda: Packed(DOCUMENTS, 4, lengths=[3, 0, 5, 1])[1], "Document 2 has 6 .* of 5"),
        (lambda: Packed(DOCUMENTS, 4, lengths=[3]), "1 values for 4 documents"),
        (lambda: Packed(iter(DOCUMENTS), 4, lengths=[3]), "these are a stream"),
        (lambda: Packed(["some text"], 4), "Document 0 has a str .* Tokenize"),
        (lambda: Packed([1, 2, 3], 4), r"Document 0 has a int.*Packed\(\[ids\]"),
        (lambda: Packed([torch.ones(1, 3, dtype=int)], 4), "return_tensors"),
        (lambda: type("Own", (Packed,), {})(DOCUMENTS, 4), "Own cannot be a subclass"),
        (lambda: Packed(table().remove_columns("input_ids"), 4), r"\['text'\] and no 'input_ids'"),
        (lambda: Packed({"train": table()}, 4), "splits"),
        (lambda: Packed([{"input_ids": [1, 2], "labels": [1]}], 4), "2 input_ids and 1 of labels"),
        (lambda: Packed([[], []], 4), "no tokens"),
        (lambda: Packed("corpus.bin", 4), "TokenFile"),
        (lambda: Packed(DOCUMENTS, 0), "length"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(treadle.UsageError, match=message):
        make()


def test_a_packing_that_ends_leaves_another_of_the_same_documents_whole():
    def documents(epoch):
        return ([number] * 4 for number in range(40))

    def step(blocks):
        lengths.extend(len(block["input_ids"]) for block in blocks)
        return {"blocks": len(blocks)}

    lengths = []
    shards = Packed(documents, 16), Packed(documents, 4)
    stream = treadle.Stream(*shards, batch_size=2, collate=list)
    treadle.Run(step, stream, sinks=[]).fit(epochs=1)
    assert sorted(lengths) == [4] * 40 + [16] * 10
