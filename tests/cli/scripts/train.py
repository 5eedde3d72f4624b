"""DIRECTORY STEPS: trains with a scheduler that any counted validation would move."""

import sys

import torch

import treadle

from tests.support.models import Augmented, noisy


def plateau(optimizer):
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    return {"scheduler": treadle.on_metric(scheduler, "valid/samples")}


data = treadle.Batches(Augmented(24), 6, micro_batch_size=3)
run, _ = noisy(sys.argv[1], train=data, learner=plateau, exact=True)
run.on("step", once=1)(lambda run: print("training"))
print(run.fit(steps=int(sys.argv[2]), validate=None).reason)
