"""Logs three steps to W&B, and kills itself alone."""

import os
import signal

import numpy as np

import treadle

data, sink = treadle.Batches(np.arange(32.0), 4), treadle.WandB(timeout=100)
run = treadle.Run(lambda batch: {"loss": batch.mean()}, data, directory="run", sinks=[sink])
run.train(3)
os.kill(os.getpid(), signal.SIGKILL)
