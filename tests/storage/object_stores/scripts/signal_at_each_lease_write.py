"""Run N gets SIGTERM at the Nth write of its lease or status, and prints its step."""

import itertools
import os
import signal

from tests.support.stores import Strict, summing


def signalling(operation, path):
    if operation == "put" and "history" not in path and next(left) == 0:
        os.kill(os.getpid(), signal.SIGTERM)


Strict.before = staticmethod(signalling)
for moment in range(4):
    left = itertools.repeat(1)
    run, _ = summing(f"strict://{moment}")
    run.train(2)
    left = itertools.count(moment, -1)
    try:
        run.train(1)
    except SystemExit:
        print(run.step)
