"""A real run of a million steps: its memory on the way, and resuming at its end."""

from functools import partial

import numpy as np
import psutil
import torch

import treadle
import treadle.torch
from benchmarks.timing import Target, Times, interleave, scratch, seconds

FLAT = 5e6
"""Bytes. Over a million steps, keeping so much as a pointer per step would take more."""

SAMPLES = np.random.default_rng(0).random((32_000, 1), np.float32)


def nearly_nothing(batch):
    """A learner that leaves all of the time and memory to the loop."""
    return {"loss": float(batch[0, 0]), "accuracy": float(batch[1, 0])}


def make_run(directory, learner=nearly_nothing):
    return treadle.Run(learner, treadle.Batches(SAMPLES, 32), directory=directory, sinks=[])


def growth(run, steps, what):
    sizes = []
    run.on("step", every=steps // 100)(lambda run: sizes.append(psutil.Process().memory_info().rss))
    run.fit(steps=steps, checkpoint=treadle.every(steps=steps // 20))
    # The first tenth fills buffers and does the first saves.
    grown = max(sizes[9:]) - sizes[9]
    return Target(
        f"Memory from step {steps // 10:,} to {steps:,}, {what}",
        f"flat: under {FLAT / 1e6:.0f} MB more",
        f"{grown / 1e6:.1f} MB more",
        grown < FLAT,
    )


def resume(directory, step):
    """Up to the end of the first new step, which is not saved."""
    if (reached := make_run(directory).train(1).step) != step + 1:
        raise RuntimeError(f"The run went on to step {reached}, not {step + 1}.")


def measure(quick):
    steps = 20_000 if quick else 1_000_000
    with scratch() as folder:
        make_run(folder / "100").fit(steps=100, checkpoint=treadle.every(steps=20))
        yield growth(make_run(folder / str(steps)), steps, "a plain function")
        model = torch.nn.Linear(1, 1)
        learner = treadle.torch.Learner(
            model, torch.optim.SGD(model.parameters()), lambda model, x: model(x).square().mean()
        )
        yield growth(make_run(folder / "torch", learner), steps // 20, "PyTorch")
        measures = {
            f"At step {step:,}": partial(seconds, resume, folder / str(step), step)
            for step in (100, steps)
        }
        megabytes = (folder / str(steps) / "metrics.jsonl").stat().st_size / 1e6
        times = Times(f"Resuming, with {megabytes:.0f} MB of history", interleave(measures, 21))
    yield times
    yield times.at_most(1.2, f"Resuming at step {steps:,}, against step 100", f"At step {steps:,}")
