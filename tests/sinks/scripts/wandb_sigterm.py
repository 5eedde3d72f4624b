"""Logs to W&B, and sends SIGTERM to its whole process group at step 3."""

import os
import signal

import numpy as np

import treadle

data, sink = treadle.Batches(np.arange(32.0), 4), treadle.WandB(timeout=100)
run = treadle.Run(lambda batch: {"loss": batch.mean()}, data, directory="run", sinks=[sink])
run.on("step", once=3)(lambda run: os.killpg(0, signal.SIGTERM))
try:
    run.fit(steps=10)
finally:
    sink.close()
