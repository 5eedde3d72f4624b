"""Loaders on two processes. Each process checks what it was given."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

import treadle
import treadle.torch

treadle.torch.setup()
FOLDER, RANK, NUMBERS = Path(sys.argv[1]), dist.get_rank(), torch.arange(7)


class Backwards:
    def __iter__(self):
        return iter(range(6, -1, -1))


class Uneven(DistributedSampler):
    def __iter__(self):
        return iter([[0, 1, 2, 3, 4], [5, 6]][self.rank])


class InPairs:
    def __init__(self, indices):
        self._indices = indices

    def __iter__(self):
        return iter(torch.tensor([*self._indices]).split(2))


class Doubled(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class Shares(IterableDataset):
    def __iter__(self):
        return iter(range(get_worker_info().id, 7, 2))


def check(name, make, steps, valid):
    """`steps` has an epoch's micro-batches. The run is stopped after its first step."""
    seen = []

    def learn(batch):
        seen.append((run.step, batch.tolist()))
        return {"sum": treadle.Sum(batch.sum())}

    for stop in (1, 2 * len(steps)):
        run = treadle.Run(learn, make(), directory=FOLDER / name, sinks=[])
        run.fit(steps=stop)
    dist.all_gather_object(everyone := [None, None], seen)
    got = [[b for own in everyone for at, b in own if at == n] for n in range(2 * len(steps))]
    assert got == 2 * steps, (name, got)
    measured = run.evaluate(make())
    assert (measured["test/samples"], measured["test/sum"]) == (7, valid), name


check(
    "sampler",
    lambda: DataLoader(NUMBERS, 4, sampler=Backwards(), num_workers=1),
    [[[6, 5], [4, 3]], [[2, 1], [0]]],
    21,
)
check(
    "by rank",
    lambda: DataLoader(NUMBERS, 2, sampler=Uneven(NUMBERS), num_workers=1),
    [[[0, 1], [5, 6]], [[2, 3]], [[4]]],
    21,
)
check(
    "by rank, wrapped",
    lambda: DataLoader(NUMBERS, batch_sampler=InPairs(Uneven(NUMBERS))),
    [[[0, 1], [5, 6]], [[2, 3]], [[4]]],
    21,
)
check(
    "subclass",
    lambda: Doubled(NUMBERS, 2, sampler=DistributedSampler(NUMBERS, shuffle=False)),
    [[[0, 2], [4, 6]], [[8, 10], [12]]],
    42,
)
check(
    "iterable",
    lambda: DataLoader(Shares(), 2, num_workers=2),
    [[[0], [2]], [[1], [3]], [[4], [6]], [[5]]],
    21,
)
with pytest.raises(treadle.UsageError, match="other samples on each process"):
    treadle.Run(print, DataLoader(NUMBERS, 2, sampler=[RANK, 2, 3]), sinks=[]).train(1)
