"""Much here takes longer than the timeout, and none of it is a stall.

The script moves the clock itself, so how busy the machine is makes no difference.
"""

import queue
import subprocess
import sys
import types

import fsspec
import numpy as np
from fsspec.implementations.memory import MemoryFileSystem

import treadle
from treadle.core.progress import watched

from tests.support.processes import wait_until

TIMEOUT = 20  # A tick is then a second.


class Clock:
    """It stands in for the monitor, and a tick has passed once the watch asks for the next."""

    pid, latest = None, None

    def __init__(self, *command, **options):
        self.stdin = self.stdout = Clock.latest = self
        self.ticks, self.asked = queue.Queue(), queue.Queue()

    def write(self, answer):
        pass

    def read(self, most):
        self.asked.put(None)
        return self.ticks.get()

    def kill(self):
        self.ticks.put(b"")

    def communicate(self):
        pass


def elapse(seconds):
    for _ in range(seconds):
        Clock.latest.ticks.put(b".")
        Clock.latest.asked.get()
    wait_until(lambda: not Clock.latest.asked.empty())


def learn(batch):
    elapse(TIMEOUT + 10 if run.step == 0 else TIMEOUT - 2)
    for number in range(2 * (run.step == 1)):
        sys.modules[f"slow_to_import_{number}"] = types.ModuleType("slow")
        elapse(TIMEOUT - 2)
    return {}


def measure(batch):
    elapse(TIMEOUT // 2)
    return {}


class SlowStore(MemoryFileSystem):
    def put_file(self, *arguments, **options):
        before = progress[0].count
        wait_until(lambda: progress[0].count > before + 1)
        super().put_file(*arguments, **options)


subprocess.Popen, progress = Clock, []
data = treadle.Batches(np.zeros(12), 2)
run = treadle.Run(
    treadle.Function(learn, eval_fn=measure), data, data, sinks=[], stall_timeout=TIMEOUT
)
run.train(3)
run.validate()
run.on("before_checkpoint")(lambda run: progress.append(watched.get()))
fsspec.register_implementation("memory", SlowStore, clobber=True)
run.checkpoint("memory://bucket/saved")
