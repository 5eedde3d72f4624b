"""DIRECTORY STEP: is killed when the scheduler has seen the validation of that step."""

import os
import signal
import sys

import torch

import treadle

from tests.support.models import noisy


class Plateau(torch.optim.lr_scheduler.ReduceLROnPlateau):
    def step(self, value):
        super().step(value)
        if run.step == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)


def learner(optimizer):
    return {"scheduler": treadle.on_metric(Plateau(optimizer, patience=1), "valid/samples")}


run, _ = noisy(sys.argv[1], learner=learner)
run.on("checkpoint")(lambda run: None)
goal = treadle.minimize("valid/samples", patience=5)
result = run.fit(checkpoint=treadle.every(epochs=1), best=goal)
print(result.step, result.best.step, round(result.metrics["train/lr"], 9))
