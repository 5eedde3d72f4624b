"""A fold's function that takes values from everywhere. Its tests edit this text."""

import argparse
import dataclasses
import functools
import math
import time

import numpy as np

WIDTH, BETAS, NAME, ROOT = 4, (0.9, 0.99), "org/small", math.sqrt
DATA, DEVICE, NUM_WORKERS, API_KEY = "/mnt/a/data", "cpu", 2, "hunter2"
STARTED, STAMP = (time.time(), time.monotonic())[0], time.strftime("%Y%m%d-%H%M%S")
TICK, MEAN, SEEN, calls = time.perf_counter(), np.float64(0.3), ["a"], 0
args = argparse.Namespace(decay=0.5, title="first")


@dataclasses.dataclass
class Settings:
    depth: int = 2
    tries: int = 0


settings = Settings(depth=3)


class Model:
    heads = 8

    def __call__(self, x):
        return x * 7 * self.heads


@functools.cache
def helper(x):
    return ROOT(x + WIDTH)


def unused():
    return 1


def make(lr):
    count = 10

    def train_fold(scale, fold, epochs=5, *, momentum=0.8):
        global calls
        nonlocal count
        calls, count = calls + 1, count + 1
        settings.tries += 1
        _ = DATA, DEVICE, NUM_WORKERS, API_KEY, STARTED, STAMP, TICK, SEEN, BETAS, NAME, MEAN
        total = helper(lr) + Model()(epochs) + args.decay + settings.depth
        return {"score": (total - momentum) * scale, "log": "/tmp/a/log"}

    return train_fold


function = functools.partial(make(0.001), 11)
