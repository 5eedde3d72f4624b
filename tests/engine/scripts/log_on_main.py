"""Stops early on a metric that only the main process logs."""

import numpy as np

import treadle
import treadle.torch

treadle.torch.setup()
data = treadle.Batches(np.arange(4.0), 2)
run = treadle.Run(lambda batch: {"loss": batch.mean()}, data, data, sinks=[])
if run.is_main:
    run.on("validation")(lambda run: treadle.log("score", abs(run.epoch - 2)))
result = run.fit(best=treadle.minimize("valid/score", patience=1))
print(result.step, result.best.step)
