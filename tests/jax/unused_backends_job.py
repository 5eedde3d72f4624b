"""Trains a plain function with JAX and PyTorch merely imported, and prints what was loaded."""

import sys

import jax  # noqa: F401
import torch  # noqa: F401

import treadle

data = treadle.Batches(list(range(8)), 4)
run = treadle.Run(lambda batch: {"loss": float(sum(batch))}, data, data, directory="run", sinks=[])
run.fit(steps=2)
print(*sys.modules)
