"""Trains in `run`, where the save of step 4 never ends."""

import sys
import time

import treadle

from tests.support.models import noisy


def hang(event, arguments):
    while event == "os.rename" and str(arguments[1]).endswith("step-000000004"):
        print("stuck")
        time.sleep(0.01)


sys.addaudithook(hang)
noisy("run")[0].fit(epochs=3, checkpoint=treadle.every(steps=2))
