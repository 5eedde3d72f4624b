"""The program behind the stored runs, which pin format version 1.

    PYTHONPATH=. python tests/stored/program.py

makes them anew. Do that only for a new format: they stand for the runs that users already have.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import treadle

from tests.soak.job import LEARNERS, Augmented, Validations

HERE = Path(__file__).parent
STORED_STEP, LAST_STEP = 6, 12


def launch(framework, directory):
    os.environ.update(KERAS_BACKEND="torch", JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    train, valid = Augmented(30, 0, lambda: None), Augmented(6, 1, lambda: None)
    sources = treadle.Batches(train, 6), treadle.Batches(valid, 6)
    run = treadle.Run(LEARNERS[framework](), *sources, directory=directory, keep=1, sinks=[])
    validations = run.track("validations", Validations())
    run.on("validation")(lambda run: validations.steps.append(run.step))
    return run


def fit(run):
    run.fit(steps=LAST_STEP, validate=treadle.every(steps=5), best=treadle.minimize("valid/loss"))


def make(framework):
    """A run that paused within its second epoch, and the history of one that did not pause."""
    directory = HERE / framework
    shutil.rmtree(directory, ignore_errors=True)
    run = launch(framework, directory)
    run.on("step", once=STORED_STEP)(lambda run: run.pause())
    fit(run)
    (directory / ".lock").unlink()
    with tempfile.TemporaryDirectory() as unbroken:
        fit(launch(framework, unbroken))
        rows = treadle.history(unbroken)
    kept = [{k: v for k, v in row.items() if not k.startswith("time/")} for row in rows]
    (HERE / f"{framework}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))


if __name__ == "__main__":
    for name in sys.argv[1:] or LEARNERS:
        make(name)
