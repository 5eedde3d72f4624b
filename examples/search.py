"""Search for a digit classifier's settings with Optuna, which prunes trials as they train.

    pip install -e ".[examples]"
    python examples/search.py

Kill it at any time and run it again. The trial that was under way goes on from its last
checkpoint, and the study ends with the same trials as if it had never stopped.
"""

import argparse
from pathlib import Path

import optuna
import torch
from optuna.trial import TrialState
from sklearn.datasets import load_digits
from torch import nn

import treadle
import treadle.torch

STAGE = 40
"""Steps between one chance of pruning and the next."""


def loss_fn(model, batch):
    images, labels = batch
    logits = model(images)
    accuracy = (logits.argmax(-1) == labels).float().mean()
    return treadle.Loss(nn.functional.cross_entropy(logits, labels), metrics={"accuracy": accuracy})


def make_run(trial, images, labels, directory):
    width = trial.suggest_int("width", 8, 256, log=True)
    dropout = trial.suggest_float("dropout", 0, 0.5)
    lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    treadle.seed(0)
    model = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10)
    )
    return treadle.Run(
        treadle.torch.Learner(model, torch.optim.Adam(model.parameters(), lr=lr), loss_fn),
        train=treadle.Batches((images[:1400], labels[:1400]), batch_size=32),
        valid=treadle.Batches((images[1400:], labels[1400:]), batch_size=256),
        directory=directory / f"trial-{trial.number}",
        keep=2,
        sinks=[],
    )


def plan(run, trial, steps):
    # A resumed run's history ends at its checkpoint, so it holds what the pruner had been told.
    for row in treadle.history(run.directory):
        if "valid/loss" in row:
            trial.report(row["valid/loss"], row["step"])
    while run.step < steps and not trial.should_prune():
        yield treadle.Train(until=(run.step // STAGE + 1) * STAGE)
        checked = yield treadle.Validate()
        trial.report(checked.metrics["valid/loss"], checked.step)
        yield treadle.Checkpoint()


def next_trial(finished):
    """A trial that follows from the finished ones alone, so a new launch gets the same one.

    It lives in a copy of the study, in memory. A kill then leaves no trial marked as running.
    """
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(n_startup_trials=5, seed=len(finished)),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    study.add_trials(finished)
    return study.ask()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", type=Path, default=Path("runs/search"))
    parser.add_argument("--trials", type=int, default=20, help="the total for the study")
    parser.add_argument("--stages", type=int, default=10, help=f"of {STAGE} steps, in a trial")
    args = parser.parse_args()
    steps = args.stages * STAGE
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32")

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    args.directory.mkdir(parents=True, exist_ok=True)
    storage = f"sqlite:///{args.directory / 'study.db'}"
    study = optuna.create_study(study_name="digits", storage=storage, load_if_exists=True)
    while len(study.trials) < args.trials:
        trial = next_trial(study.trials)
        run = make_run(trial, images, labels, args.directory)
        if run.resumed:
            print(f"Trial {trial.number} goes on from step {run.step}.")
        run.execute(plan(run, trial, steps))
        loss = run.metrics["valid/loss"]
        trial.set_user_attr("accuracy", run.metrics["valid/accuracy"])
        if run.step < steps:
            study.add_trial(trial.study.tell(trial, state=TrialState.PRUNED))
        else:
            study.add_trial(trial.study.tell(trial, loss))
        ending = "pruned" if run.step < steps else "finished"
        print(f"Trial {trial.number} {ending} at step {run.step}, with a loss of {loss:.3f}.")

    best = study.best_trial
    print(f"Best: trial {best.number}, {best.user_attrs['accuracy']:.1%} right, {best.params}")


if __name__ == "__main__":
    main()
