"""Processes that differ, rightly or by mistake. Run with a directory."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
from torch import nn

import treadle
import treadle.torch

from tests.support.compare import assert_same_weights, checkpoints
from tests.support.models import Counter
from tests.support.resuming import X, Y, batches_of, mlp, run_for

treadle.torch.setup()
root, rank = Path(sys.argv[1]), dist.get_rank()

with pytest.raises(treadle.UsageError, match="training data has other samples"):
    run_for(mlp(), train=treadle.Batches((X[rank::2], Y[rank::2]), 4))
with pytest.raises(treadle.UsageError, match="validation set 'valid' has other samples"):
    run_for(mlp(), valid=treadle.Batches((X + rank, Y), 4))
by_rank = treadle.Mix({"web": lambda epoch: range(rank, 99, 2)}, {"web": 1}, 4)
with pytest.raises(treadle.UsageError, match="'web' gives different items on processes 0 and 1"):
    batches_of(by_rank, steps=1)

# A script that seeds by rank has the first process's seed, and its generators too.
treadle.seed(rank)
generator = np.random.default_rng(rank)
data = treadle.Batches([*range(8)], 8, collate=lambda rows: np.array(rows) + generator.random())
dist.all_gather_object(shares := [None, None], batches_of(data, steps=1)[0])
assert sorted(int(value) for share in shares for value in share) == [*range(8)]

run = run_for(model := mlp(), root / "drifts")
run.on("step", once=2)(lambda run: run.is_main and model[0].weight.data.mul_(0.5))
with pytest.raises(treadle.UsageError, match=r"0\.weight differs between processes 0 and 1"):
    run.fit(steps=3)
assert checkpoints(root / "drifts") == []


class Carries(nn.Module):
    hidden = 0.0

    def forward(self, x):
        self.hidden = 0.5 * self.hidden + x.mean().item()
        return x + self.hidden


def launch(directory, steps):
    run = run_for(model := mlp(Carries()), directory)
    counter = run.track("own", Counter())
    run.on("step")(lambda run: setattr(counter, "value", counter.value + rank + 1))
    run.fit(steps=steps)
    assert counter.value == steps * (rank + 1)
    return model


launch(root / "own", 3)
assert_same_weights(launch(root / "own", 6), launch(None, 6))
