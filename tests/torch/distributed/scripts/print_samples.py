"""SOURCE DIRECTORY STEPS: prints the samples of each of so many more steps, and saves."""

import sys

import numpy as np

import treadle
import treadle.torch

source, directory, steps = sys.argv[1:]
samples = np.arange(23)
data = {
    "batches": lambda: treadle.Batches(samples, 5, workers=1),
    "tokens": lambda: treadle.TokenBatches(samples, samples % 4 + 1, 6, accumulate=3),
    "stream": lambda: treadle.Stream(range(12), range(12, 23), batch_size=5, shuffle_buffer=4),
}[source]()
run = treadle.Run(lambda batch: {"seen": batch}, data, directory=directory)
print([step["train/seen"].tolist() for step in run.train(int(steps)).per_step])
run.checkpoint()
