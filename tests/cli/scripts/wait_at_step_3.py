"""DIRECTORY: saves at step 3 of 10, and waits there."""

import sys
import time

import treadle

run = treadle.Run(lambda b: {"x": b[0]}, treadle.Batches([1.0], 1), directory=sys.argv[1])


@run.on("step")
def wait(run):
    if run.step == 3:
        run.checkpoint()
        print("waiting")
        time.sleep(300)


run.fit(steps=10)
