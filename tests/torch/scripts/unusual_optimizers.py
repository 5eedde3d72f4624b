"""Unusual optimizers on any number of processes, each with a run under the given directory."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import treadle
import treadle.torch

from tests.support.models import classify, points
from tests.support.optimizers import AskingFirst, ScheduleFree


def run_of(make, directory=None, *, shard=False, loss_fn=classify, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 2))
    if shard and several:
        fully_shard(model)
    learner = treadle.torch.Learner(model, make(model), loss_fn, **options)
    # The last step of an epoch leaves a process with no micro-batch.
    data = treadle.Batches(points(12), 9, micro_batch_size=3)
    return treadle.Run(learner, data, data, directory=directory, sinks=[])


def sharpness_aware(model):
    return AskingFirst(model.parameters(), lr=0.1, momentum=0.9)


def adapt_on_one_process(model, batch):
    model[0].bias.data += dist.get_rank()
    return classify(model, batch)


def without_labels(model, batch):
    logits = model(batch[0])
    ignored = torch.full_like(batch[1], -100)
    guarded = nn.functional.cross_entropy(logits, ignored).nan_to_num()
    return guarded + logits.square().mean()


treadle.torch.setup()
several, root = dist.is_initialized() and dist.get_world_size() > 1, Path(sys.argv[1])
for make in (sharpness_aware, ScheduleFree):
    for shard in (False, True):
        for steps in (2, 4) if several else (4,):
            directory = root / f"{make.__name__}-{shard}"
            run_of(make, directory, shard=shard, clip_value=0.1).fit(steps=steps)
for shard in (False, True):
    run = run_of(sharpness_aware, shard=shard, loss_fn=without_labels)
    assert [row["train/skipped"] for row in run.train(2).per_step] == [0, 0]
if several:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with pytest.raises(treadle.UsageError, match=r"ZeroRedundancyOptimizer.*fully_shard"):
        run_of(lambda model: ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
    with pytest.raises(treadle.UsageError, match=r"changed the parameter 0\.bias"):
        run_of(sharpness_aware, eval_fn=adapt_on_one_process).validate()
    dist.barrier()
