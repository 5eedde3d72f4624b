"""DIRECTORY STEPS MODE: trains with diagnostics, in the mode `plain`, `exact` or `sharded`."""

import os
import sys

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import treadle
import treadle.torch

from tests.support.models import Augmented, noisy

directory, steps, mode = sys.argv[1:]
treadle.torch.setup()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Dropout(0.1), nn.Linear(7, 1))
model.unused = nn.Parameter(torch.ones(3))
if mode == "sharded" and os.environ["WORLD_SIZE"] != "1":
    fully_shard(model, ignored_params={model[0].bias, model.unused})


def loss_fn(model, batch):
    x, y = batch  # Some micro-batches have weight 0, and a mean of NaN.
    return treadle.Loss(((model(x)[:, 0] - 3) ** 2 * y).sum() / y.sum(), weight=y.sum())


options = {"ema": 0.5, "optimizer_fields": ["exp_avg_sq", "step"]}
diagnostics = treadle.Diagnostics(**options, noise_scale=mode != "sharded" or steps == "2")
run, _ = noisy(
    directory,
    model=model,
    loss_fn=loss_fn,
    train=treadle.Batches(Augmented(30), 12, micro_batch_size=3),
    learner={"clip_norm": 0.5, "diagnostics": diagnostics},
    exact=mode == "exact",
    sinks=None,
)
run.fit(steps=int(steps), validate=None)
