"""Every data source, stopped and resumed through a run directory at each position."""

import itertools
import random
from functools import partial

import datasets
import numpy as np
import pytest
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import treadle
import treadle.text
from treadle import Batches, Mix, Stream, TokenBatches
from treadle.core import trees
from treadle.core.seeds import Seeds
from treadle.data.source import Position, ReadContext, as_source
from treadle.text import Packed

from tests.support.compare import rows

STEPS = 8
"""Enough to enter the third epoch of most sources below."""


def noisy(number):
    """A sample that draws from all three global generators."""
    return np.array([number, random.random() + np.random.rand() + torch.rand(()).item()])


def noisy_pad(samples):
    return treadle.text.pad(samples) + np.random.rand()


class Dataset:
    def __init__(self, count=11, first=0):
        self.numbers = range(first, first + count)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return noisy(self.numbers[index])


class StatefulIterator:
    def __init__(self, start, stop):
        self.next, self.stop = start, stop

    def __iter__(self):
        return self

    def __next__(self):
        if self.next == self.stop:
            raise StopIteration
        self.next += 1
        return noisy(self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class StatefulIterable(torch_data.IterableDataset):
    """It starts wherever it was last told to, and its state is a live list."""

    def __init__(self):
        self.start, self.at, self.epoch = 0, [0], 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for number in range(self.start, 11):
            self.at[0] = number + 1
            yield noisy(100 * self.epoch + number)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"][0]


class SelfSharding(torch_data.IterableDataset):
    def __iter__(self):
        info = torch_data.get_worker_info()
        first, stride = (0, 1) if info is None else (info.id, info.num_workers)
        return (torch.from_numpy(noisy(number)) for number in range(first, 13, stride))


class Reshuffled:
    """A batch sampler that shuffles its own list again in each epoch."""

    def __init__(self):
        self.order = list(range(11))

    def __iter__(self):
        random.shuffle(self.order)
        return (self.order[at : at + 4] for at in range(0, 11, 4))


class Counting(torch_data.Sampler):
    """It counts its epochs itself, and has a generator of its own."""

    def __init__(self):
        self.epoch, self.generator = 0, np.random.default_rng(1)

    def __iter__(self):
        self.epoch += 1
        for _ in range(7 + self.epoch):
            yield self.generator.integers(11)


class Mixing(DataLoader):
    """It mixes each batch with the one before, by a share that grows with the epochs."""

    epochs = 0

    def __iter__(self):
        self.epochs, before = self.epochs + 1, 0
        for batch in super().__iter__():
            yield batch + before * self.epochs * random.random()
            before = batch.mean()


def generated(count, first=0):
    return lambda epoch: (noisy(first + 100 * epoch + number) for number in range(count))


def lengths(epoch=0):
    return [1 + (5 * number + epoch) % 6 for number in range(13 + epoch)]


def sequences(epoch=0):
    return [[100 * epoch + number] * length for number, length in enumerate(lengths(epoch))]


def tokens(**options):
    return partial(TokenBatches, sequences(), lengths(), 10, collate=noisy_pad, **options)


def hugging_face(change=lambda dataset: dataset):
    def make(workers):
        table = datasets.Dataset.from_dict({"x": list(range(11))})
        dataset = change(table.to_iterable_dataset(num_shards=3))
        return Stream(dataset, batch_size=4, shuffle_buffer=3, workers=workers)

    return make


def document(sample):
    """Its length and its tokens depend on what was drawn for the sample."""
    number, drawn = (int(1000 * each) for each in sample)
    return [number + drawn] * (1 + drawn % 5)


class StatefulDocuments(StatefulIterator):
    def __next__(self):
        return document(super().__next__())


def mixed_blocks(workers):
    corpora = {
        "indexed": Packed(sequences(), 7, split=False),
        "cut": Packed(lambda epoch: StatefulDocuments(0, 9), 7),
        "forward": Packed(lambda epoch: map(document, generated(6)(epoch)), 7, split=False),
    }
    return Mix(corpora, dict.fromkeys(corpora, 1), 4, micro_batch_size=3, workers=workers)


ARRAYS = (np.arange(11), torch.arange(11.0))

SOURCES = {
    "arrays": partial(Batches, ARRAYS, 4),
    "dataset": partial(Batches, Dataset(), 4, micro_batch_size=3),
    "dataset as a column": partial(Batches, (Dataset(), np.arange(11)), 4),
    "drop_last": partial(Batches, Dataset(), 3, drop_last=True),
    "weights": partial(Batches, Dataset(), 4, weights=np.arange(11)),
    "lists": partial(Batches, Dataset(), [6, 3], shuffle=[False, True]),
    "function": partial(Batches, lambda epoch: Dataset(7 + 2 * epoch, 100 * epoch), 4),
    "ready-made": partial(Batches, [np.arange(size) for size in (1, 2, 3)], None),
    "loader": lambda workers: DataLoader(Dataset(), 4, shuffle=True, num_workers=workers),
    "stateful loader": lambda workers: StatefulDataLoader(
        Dataset(), 4, shuffle=True, num_workers=workers
    ),
    "batch sampler": lambda workers: DataLoader(
        Dataset(), batch_sampler=Reshuffled(), num_workers=workers
    ),
    "sampler": lambda workers: DataLoader(Dataset(), 4, sampler=Counting(), num_workers=workers),
    "loader subclass": lambda workers: Mixing(
        Dataset(), 4, True, generator=torch.Generator().manual_seed(5), num_workers=workers
    ),
    "tokens": tokens(accumulate=2),
    "tokens, lists": tokens(accumulate=[3, 2], shuffle=[False, True], max_length=5, skip_long=True),
    "tokens, same process": tokens(accumulate=2, same_process=True),
    "tokens, drop_last": tokens(accumulate=4, drop_last=True),
    "tokens, function": partial(
        TokenBatches, sequences, lengths, 10, accumulate=2, collate=noisy_pad
    ),
    "stream, list": partial(Stream, list(range(12)), batch_size=4, shuffle_buffer=6),
    "stream, function": partial(Stream, generated(11), batch_size=[6, 3], shuffle_buffer=5),
    "stream, shards": partial(
        Stream, generated(3), generated(8, 20), generated(4, 40), batch_size=5, micro_batch_size=2
    ),
    "stream, ready-made": partial(
        Stream, generated(2), generated(1, 20), batch_size=None, shuffle_buffer=2, collate=np.sqrt
    ),
    "stream, endless generator": lambda workers: Stream(
        map(noisy, itertools.count()), batch_size=3, shuffle_buffer=7, workers=workers
    ),
    "stream, stateful iterator": lambda workers: Stream(
        StatefulIterator(0, 12), batch_size=4, micro_batch_size=3, workers=workers
    ),
    "stream, stateful iterable": lambda workers: Stream(
        StatefulIterable(), batch_size=4, shuffle_buffer=5, workers=workers
    ),
    "stream, mixed shards": partial(
        Stream,
        lambda epoch: StatefulIterator(0, None),
        lambda epoch: StatefulIterator(100, 105),
        generated(7, 200),
        batch_size=3,
        shuffle_buffer=4,
        collate=noisy_pad,
    ),
    "stream, loader": lambda workers: DataLoader(SelfSharding(), 2, drop_last=True, num_workers=2),
    "mix": lambda workers: Mix(
        {"a": Dataset(5), "b": StatefulIterable(), "c": map(noisy, itertools.count())},
        lambda step: {"a": step % 3, "b": 2, "c": 0.7},
        5,
        workers=workers,
    ),
    "mix, packed": mixed_blocks,
    "stream, packed": lambda workers: Stream(
        Packed(lambda epoch: StatefulDocuments(0, 40), 5, split=False),
        Packed(lambda epoch: StatefulDocuments(100, 109), 5),
        batch_size=4,
        workers=workers,
    ),
    "Hugging Face": hugging_face(),
    "Hugging Face, mapped": hugging_face(
        lambda dataset: dataset.map(
            lambda batch: {"y": [2 * x for x in batch["x"]]}, batched=True, batch_size=2
        ).filter(lambda row: row["x"] != 5)
    ),
    "Hugging Face, shuffled": hugging_face(lambda dataset: dataset.shuffle(seed=0, buffer_size=4)),
}

every_source = pytest.mark.parametrize("make", SOURCES.values(), ids=list(SOURCES))


def plain(batch):
    return [np.asarray(leaf).tolist() for leaf in trees.leaves(batch)]


def train(source, directory, until, seen):
    """A launch that goes on to step `until`, and adds each micro-batch to `seen`."""

    def learn(batch):
        seen.append((run.step, run.epoch, plain(batch), random.random()))

    # What a launch finds in the generators must not matter.
    treadle.seed(until)
    run = treadle.Run(learn, source, directory=directory, seed=3, sinks=[])
    run.execute([treadle.Train(until=until), treadle.Checkpoint()])


@every_source
@pytest.mark.parametrize("workers", [(0,), (2, 1, 0)], ids=["alone", "workers"])
def test_stopping_at_every_position_changes_nothing(make, workers, tmp_path):
    expected, seen = [], []
    train(make(workers=0), tmp_path / "whole", STEPS, expected)
    for stop, count in zip(range(1, STEPS + 1), itertools.cycle(workers)):
        train(make(workers=count), tmp_path / "stopped", stop, seen)
    assert {step for step, *_ in expected} == set(range(STEPS))
    assert seen == expected
    assert rows(tmp_path / "stopped") == rows(tmp_path / "whole")


@every_source
def test_a_run_resumed_at_any_position_goes_on_as_the_unbroken_one(make, tmp_path):
    expected = []
    train(make(workers=0), tmp_path / "whole", STEPS, expected)
    for stop in range(1, STEPS):
        seen = []
        train(make(workers=0), tmp_path / str(stop), stop, seen)
        train(make(workers=0), tmp_path / str(stop), STEPS, seen)
        assert seen == expected, f"Stopped after step {stop}."


def read(make, rank, processes):
    source = as_source(make(workers=0), "train")
    reading = ReadContext(Seeds(3), True, rank, processes, split=processes)
    steps = []
    while len(steps) < STEPS:
        start = steps[-1].after if steps else Position()
        steps += itertools.islice(source.read(start, reading), STEPS - len(steps))
    return steps


def place(cursor):
    """A cursor without the micro-batches that each of a loader's workers has counted."""
    workers = [each | {"micro_batches": 0} for each in (cursor or {}).get("workers", ())]
    return cursor | {"workers": workers} if workers else cursor


def flat(drawn):
    return [int(index) for part in drawn.indices for index in part]


@every_source
def test_steps_are_the_same_on_one_to_four_processes(make):
    alone = read(make, 0, 1)
    fixed = as_source(make(workers=0), "train").micro_batching is not None
    for processes in (2, 3, 4):
        ranks = [read(make, rank, processes) for rank in range(processes)]
        for expected, *shares in zip(alone, *ranks, strict=True):
            assert all(flat(share) == flat(expected) for share in shares)
            assert all(share.after == shares[0].after for share in shares)
            assert place(shares[0].after.cursor) == place(expected.after.cursor)
            loaded = [each for share in shares for each in share.micro_batches]
            assert [each.index for each in loaded] == list(range(len(shares[0].indices)))
            if fixed:
                assert [(each.position, plain(each.data)) for each in loaded] == [
                    (each.position, plain(each.data)) for each in expected.micro_batches
                ]
