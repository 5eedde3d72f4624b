"""SAMPLES: prints a metric of each kind, from two validations and an epoch of training."""

import sys

import numpy as np
import torch

import treadle


def measure(y):
    class Joined(treadle.Metric):
        def __init__(self, values):
            self.values = values

        def merge(self, other):
            return Joined(torch.cat([self.values, other.values]))

        def compute(self):
            return self.values.tolist()

    return {
        "mean": y.double().mean(),
        "sum": treadle.Sum(y).map(lambda total: 2 * total),
        "collected": treadle.Collect(y).map(np.ndarray.tolist),
        "reduced": treadle.Reduce(y, lambda values: torch.cat(values).tolist()),
        "class": Joined(y),
    }


data = treadle.Batches(torch.arange(int(sys.argv[1])), 8, shuffle=False)
run = treadle.Run(measure, data, data, sinks=[])
replies = run.validate(), run.validate(), run.train(len(data))
print([{name.split("/")[1]: v for name, v in r.metrics.items()} for r in replies])
