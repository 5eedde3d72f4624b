"""Much here takes longer than the timeout, and none of it is a stall."""

import os
import signal
import time

import fsspec
import numpy as np
from fsspec.implementations.memory import MemoryFileSystem

import treadle

TIMEOUT = 3
rank = int(os.getenv("RANK", 0))
if "RANK" in os.environ:
    import treadle.torch

    treadle.torch.setup()


def learn(batch):
    if run.step == 0 and rank == 0:
        time.sleep(1.25 * TIMEOUT)  # As a compilation would.
    if run.step == 2 and "RANK" not in os.environ:
        print("suspended")
        os.kill(os.getpid(), signal.SIGSTOP)
    return {}


def measure(batch):
    time.sleep(0.1 * (rank == 0))
    return {}


data = treadle.Batches(np.zeros(4), 2)
valid = treadle.Batches(np.zeros(80), 2)
run = treadle.Run(
    treadle.Function(learn, eval_fn=measure), data, valid, sinks=[], stall_timeout=TIMEOUT
)
run.train(3)
time.sleep(1.5 * TIMEOUT * (rank == 0))
run.validate()


class SlowStore(MemoryFileSystem):
    def put_file(self, *arguments, **options):
        time.sleep(1.5 * TIMEOUT)
        super().put_file(*arguments, **options)


fsspec.register_implementation("memory", SlowStore, clobber=True)
run.checkpoint("memory://bucket/saved")
