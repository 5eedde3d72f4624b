"""Reads on the main process a metric that only the other gives, then a throughput."""

import numpy as np

import treadle
import treadle.torch

data = treadle.Batches(np.arange(8.0), 4, shuffle=False)
run = treadle.Run(lambda y: {"late": y.mean()} if y[0] % 4 else {}, data, sinks=[])
if run.is_main:
    run.on("step")(lambda run: print(run.metrics["train/late"]))
print(run.train(2).metrics["train/late"])
ticks = iter([0, 2])
throughput = treadle.Throughput(clock=lambda: next(ticks))
throughput.update(100 if run.is_main else 50)
print(throughput.compute())
