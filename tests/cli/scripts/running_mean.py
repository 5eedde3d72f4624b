"""STEPS [FLAW]: a program for `treadle check`, with one of two flaws or with none.

It uses NumPy only, because each check starts it three times.
"""

import sys
from pathlib import Path

import numpy as np

import treadle


class Weight:
    value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Data:
    def __init__(self, unseeded):
        self.unseeded = unseeded
        self.rng = np.random.default_rng(None if unseeded else 0)
        self.offset = self.rng.random() / 1000

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + (self.offset if self.unseeded else self.rng.random())


def main(steps, flaw=None):
    calls = 0

    def update(batch):
        nonlocal calls
        calls += 1
        divisor = calls if flaw == "counter" else run.step + 1
        weight.value += (batch.mean() - weight.value) / divisor
        return {"loss": weight.value}

    run = treadle.Run(update, treadle.Batches(Data(flaw == "unseeded"), 4), directory="mine")
    weight = run.track("weight", Weight())
    run.on("step", once=2)(lambda run: run.checkpoint("kept"))
    try:
        run.fit(steps=int(steps))
    finally:
        Path("after fit").touch()


main(*sys.argv[1:])
