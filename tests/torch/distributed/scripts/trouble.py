"""DIRECTORY TROUBLE: trains, and has that trouble on the second process alone."""

import os
import signal
import sys
import time

import torch

import treadle

from tests.support.models import Augmented, classify, noisy

directory, trouble = sys.argv[1:]
here = os.environ["RANK"] == "1"


def loss_fn(model, batch):
    loss = classify(model, batch).value
    if here and model.training and run.step == 2:
        if trouble == "nan":
            return loss * torch.nan
        if trouble == "memory in forward":
            torch.empty(2**60)
        if trouble == "memory in backward":
            loss.register_hook(lambda gradient: torch.empty(2**60))
        if trouble == "stop":
            run.stop()
        if trouble == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        if trouble == "exception":
            raise KeyError("the cause")
        if trouble == "clock":
            time.monotonic = lambda now=time.monotonic: now() + 1000
    return loss


class Data(Augmented):
    def __getitem__(self, index):
        if here and trouble == "worker":
            raise KeyError("the cause")
        return super().__getitem__(index)


data = treadle.Batches(Data(90), 9, workers=int(trouble == "worker"))
skip = {"skip": ["nonfinite", "out_of_memory"]}
run, model = noisy(directory, loss_fn=loss_fn, train=data, learner=skip, keep=None)
if trouble == "handler" and here:
    run.on("step", once=3)(lambda run: run.stop())
if trouble == "clock":
    # Only the main process's clock decides, so it is the one to jump.
    here = run.is_main
cadence = treadle.every(steps=1) if trouble[:3] in ("nan", "mem") else treadle.every(minutes=5)
try:
    print(run.fit(steps=8, checkpoint=cadence).reason)
finally:
    print(run.step, [value.sum().item() for value in model.state_dict().values()])
