"""DIRECTORY: trains until a metric says so, then has one process alone use the best weights."""

import sys

import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import treadle
import treadle.torch

from tests.support.models import network, noisy, points

treadle.torch.setup()
model = network()
model[1], model[4] = torch.nn.Identity(), DDP(model[4])
# The last step of an epoch leaves one process idle, which DDP's own exchange would hang on.
run, _ = noisy(sys.argv[1], model=model, train=treadle.Batches(points(13), 6))
run.execute([treadle.Train(99, when=lambda run: run.metrics["train/samples"] == 1)])
print(run.step)


@run.on("step", once=5)
def export(run):
    if not run.is_main:
        with run.best_weights():
            print("held")


run.fit(steps=6, best=treadle.minimize("valid/loss"))
