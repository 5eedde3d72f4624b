"""Does a sweep of 20 trials find as good a rate as 20 full runs, in under half their steps?

    python -m benchmarks.sweeping [SEED...]

The full runs try 20 rates, evenly spaced on a log scale over the sweep's range. The best of many
noisy runs is partly luck, so the two rates that were found are also tried with five other seeds. It
counts steps and not time, so the machine may be busy. It exits with 1 if a target is missed.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import treadle
import treadle.torch
from benchmarks import ROOT

TRIALS, STEPS, VALIDATE_EVERY, RATES = 20, 540, 60, (1e-4, 10.0)


def loss_fn(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def digits(data: str, lr: float):
    images, labels = np.load(data).values()
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    return treadle.Task(
        treadle.torch.Learner(model, optimizer, loss_fn),
        treadle.Batches((images[:1300], labels[:1300]), 32),
        treadle.Batches((images[1300:], labels[1300:]), 512),
    )


def write_digits(path):
    from sklearn.datasets import load_digits  # Here, so that no trial has to import it.

    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    np.savez(path, (pixels[order] / 16).astype("float32"), labels[order])


def full_run(data, lr, seed):
    """Its best loss, and the steps that it took. One that diverges ends there."""
    treadle.seed(seed)
    task = digits(data, lr)
    run = treadle.Run(task.learner, task.train, task.valid, sinks=[])
    best = treadle.minimize("valid/loss")
    try:
        run.fit(steps=STEPS, validate=treadle.every(steps=VALIDATE_EVERY), best=best)
    except treadle.StepError:
        return np.inf, run.step
    return run.best.value, run.step


def sweep(data, folder, seed):
    """The winner's loss and rate, and the steps of all trials."""
    fit = {
        "steps": STEPS,
        "validate": {"steps": VALIDATE_EVERY},
        "best": {"minimize": "valid/loss"},
    }
    values = {"task": "benchmarks.sweeping:digits", "data": data, "seed": seed, "sinks": []}
    values |= {"directory": str(folder), "fit": fit}
    values["search"] = {"trials": TRIALS, "space": {"lr": {"log": RATES}}}
    (file := folder.with_suffix(".yaml")).write_text(json.dumps(values))
    command = [sys.executable, "-m", "treadle", "sweep", file]
    subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.DEVNULL)
    trials = json.loads((folder / "sweep.json").read_text())["trials"]
    winner = min((each for each in trials if each["value"]), key=lambda each: each["value"])
    steps = sum(treadle.history(run)[-1]["step"] for run in folder.glob("trial-*"))
    return winner["value"], float(winner["values"]["lr"]), steps


def main(seeds):
    shares, ratios = [], []
    with tempfile.TemporaryDirectory() as folder:
        write_digits(data := f"{folder}/digits.npz")
        for seed in seeds:
            full = {lr: full_run(data, float(lr), seed) for lr in np.geomspace(*RATES, TRIALS)}
            best = min(full, key=full.get)
            loss, rate, steps = sweep(data, Path(folder, f"sweep-{seed}"), seed)
            shares.append(steps / sum(count for _, count in full.values()))
            others = range(100 + 5 * seed, 105 + 5 * seed)
            theirs, ours = (
                statistics.mean(full_run(data, float(lr), other)[0] for other in others)
                for lr in (best, rate)
            )
            ratios.append(ours / theirs)
            print(
                f"seed {seed}: full runs {full[best][0]:.4f} at {best:.3g}, "
                f"sweep {loss:.4f} at {rate:.3g}, in {shares[-1]:.0%} of their steps. "
                f"With other seeds those rates give {theirs:.4f} and {ours:.4f}.",
                flush=True,
            )
    ratio = statistics.mean(ratios)
    return {
        f"under half the steps for every seed: at most {max(shares):.0%}": max(shares) < 0.5,
        f"a loss within 5% with other seeds: {ratio:.3f} times theirs": ratio <= 1.05,
    }


if __name__ == "__main__":
    targets = main([*map(int, sys.argv[1:])] or range(5))
    for target, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'} {target}")
    sys.exit(not all(targets.values()))
