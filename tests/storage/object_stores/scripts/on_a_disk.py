"""Trains on a disk, and prints the history's length and whether fsspec got imported."""

import sys

import treadle

treadle.Run(lambda batch: {}, treadle.Batches([1], 1), directory="run").fit(steps=1)
print(len(treadle.history("run")), "fsspec" in sys.modules)
