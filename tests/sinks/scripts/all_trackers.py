"""DIRECTORY STEP: trains with every tracker, and is killed at that step, or never for 0."""

import contextlib
import os
import pathlib
import random
import signal
import sqlite3
import sys
import time

import numpy as np

import treadle

directory, kill_at = pathlib.Path(sys.argv[1]), int(sys.argv[2])


def measure(batch):
    return {"loss": batch.mean() + random.random(), "top@1": 1}


def sent(step):
    with contextlib.suppress(sqlite3.Error):
        store = sqlite3.connect(f"file:{directory}/mlflow.db?mode=ro", uri=True)
        rows = store.execute("select 1 from metrics where step = ?", [step]).fetchall()
        return rows and list(directory.glob("wandb/offline-run-*/*.wandb"))


data = treadle.Batches(np.arange(32.0), batch_size=4)
sinks = [
    treadle.TensorBoard(),
    treadle.MLflow(experiment="tests", params={"width": 8}, timeout=100),
    treadle.WandB("tests", config={"width": 8}, timeout=100),
]
learner = treadle.Function(measure, eval_fn=measure)
run = treadle.Run(learner, data, valid=data, directory=directory, sinks=sinks, config={"lr": 0.5})


@run.on("validation")
def show(run):
    picture = treadle.Image(np.full((2, 5), run.step, np.uint8))
    treadle.log("seen", [picture, treadle.Text(f"<{run.step}>")])


@run.on("step", when=lambda run: run.step == kill_at)
def kill(run):
    while kill_at == 17 and not sent(15):
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)


@run.on("checkpoint")
def wait_for_the_files(run):
    pass


run.fit(steps=30, validate=treadle.every(steps=5), checkpoint=treadle.every(steps=10))
