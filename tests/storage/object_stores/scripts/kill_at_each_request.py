"""Forks run N, kills it before its Nth write or delete, and so on until a run finishes.

Each prints its number and its step whenever a save has been confirmed.
"""

import itertools
import os
import signal

import treadle

from tests.support.stores import Strict, summing


def attempt(left):
    def count(operation, path):
        nonlocal left
        left -= operation in ("put", "delete")
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def plan():
        for steps in (1, 1, 0):  # the first, a newer one, and the same step again
            yield treadle.Train(steps)
            yield treadle.Checkpoint()
            print(number, run.step)
        yield treadle.Train(1)

    Strict.before = staticmethod(count)
    run, _ = summing(f"strict://{number}", keep=1)
    run.execute(plan())
    os._exit(0)


summing(None)[0].train(1)
for number in itertools.count():
    if not os.fork():
        attempt(number)
    if not os.wait()[1]:
        break
