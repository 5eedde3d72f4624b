"""DIRECTORY STEPS [OPTION...]: trains under FSDP2. A path as an option gives starting weights."""

import os
import sys

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import treadle
import treadle.torch

from tests.support.models import Augmented, noisy

directory, steps, *options = sys.argv[1:]
treadle.torch.setup()
torch.manual_seed(0)
# Running statistics are the first process's, and so depend on the number of processes.
norm = nn.BatchNorm1d(7, track_running_stats="resized" not in options)
model = nn.Sequential(
    nn.Linear(4, 7, bias=False),
    norm,
    nn.Dropout(0.1),
    nn.Linear(7, 7),
    nn.Tanh(),
    nn.Linear(7, 7),
    nn.Linear(7, 2),
)
model[5].weight = model[3].weight
if os.environ["WORLD_SIZE"] != "1":
    names = ("replicate", "shard")
    hybrid = "hybrid" in options
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names) if hybrid else None
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh, ignored_params={model[6].bias})


def loss_fn(model, batch):
    x, y = batch
    if "memory" in options and os.environ["RANK"] == "1":
        torch.empty(2**60)
    # Some micro-batches have weight 0, and a mean of NaN.
    losses = nn.functional.cross_entropy(model(x).float(), y, reduction="none")
    return treadle.Loss((losses * y).sum() / y.sum(), weight=y.sum())


learner = {"clip_norm": 0.5, "ema": 0.5, "skip": ["nonfinite", "out_of_memory"]}
start = [treadle.weights(option) for option in options if "/" in option]
run, _ = noisy(
    directory,
    model=model,
    loss_fn=loss_fn,
    train=treadle.Batches(Augmented(27), 12, micro_batch_size=3),
    valid=treadle.Batches(Augmented(11, seed=1), 4, micro_batch_size=4),
    learner=learner | ({"precision": "fp16"} if "fp16" in options else {}),
    exact="exact" in options,
    start_from=start[0] if start else None,
)
best = run.fit(steps=int(steps), best=treadle.minimize("valid/loss")).best
with run.best_weights():
    print(best.value, run.validate().metrics["valid/loss"])
