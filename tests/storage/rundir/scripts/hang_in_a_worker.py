"""DIRECTORY: trains on data that its loader worker never finishes loading."""

import sys
import time

import treadle

from tests.support.models import Augmented, noisy


class Stuck(Augmented):
    def __getitem__(self, index):
        print("loading")
        time.sleep(600)


noisy(sys.argv[1], train=treadle.Batches(Stuck(), 6, workers=1))[0].fit(steps=1)
