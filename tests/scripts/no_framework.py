"""Trains and resumes a plain function, and prints the frameworks that got imported."""

import sys

import treadle
import treadle.protocol
import treadle.text

for steps in (2, 4):
    run = treadle.Run(lambda b: {"x": b.mean()}, treadle.Batches([1, 2], 2), directory="run")
    run.fit(steps=steps)
print(run.restarts, {"torch", "jax", "keras", "tensorflow"} & set(sys.modules))
