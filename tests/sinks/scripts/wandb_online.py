"""Launches beside the script's own W&B run, and then two trials as a sweep's agent runs them."""

import os

import numpy as np
import wandb

import treadle


def fit(directory, steps, on_start=None):
    data = treadle.Batches(np.arange(8.0), 2, shuffle=False)
    sink = treadle.WandB("tests", config={"width": 8, "data": "s3://a/b?token=hunter2"})
    run = treadle.Run(lambda batch: {"loss": batch.mean()}, data, directory=directory, sinks=[sink])
    if on_start:
        run.on("start")(on_start)
    run.fit(steps=steps)


fit("own", 2, lambda run: wandb.init(id="own", config={"width": 4}))
fit("own", 3)
wandb.log({"mine": 1})
wandb.finish()
fit("own", 4, lambda run: wandb.init(id="own", resume="must"))
wandb.finish()

for trial in ("bare", "with-init"):
    os.environ.update(WANDB_SWEEP_ID="sweep", WANDB_RUN_ID=trial)
    wandb.teardown()
    if trial == "with-init":
        wandb.init()
    fit(trial, 2)
    wandb.finish()
