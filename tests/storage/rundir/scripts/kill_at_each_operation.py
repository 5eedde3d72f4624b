"""Forks run N, kills it at the Nth file operation of two saves, and prints how many died."""

import itertools
import os
import signal
import sys

import treadle

from tests.support.stores import summing


def attempt(left):
    def count(event, arguments):
        nonlocal left
        if event in ("open", "os.mkdir", "os.chmod", "os.rename", "os.remove", "os.rmdir"):
            left -= 1
            if left < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    def plan():
        yield treadle.Train(1)
        yield treadle.Checkpoint()
        yield treadle.Train(1)
        sys.addaudithook(count)
        yield treadle.Checkpoint()  # a new one, and the clean-up of the old
        yield treadle.Checkpoint()  # the same step again, which replaces it
        os._exit(0)

    summing(str(left), keep=1)[0].execute(plan())


summing("warm")[0].fit(steps=1)
for operation in itertools.count():
    if not os.fork():
        attempt(operation)
    if not (status := os.wait()[1]):
        break
    assert status == signal.SIGKILL
print(operation)
