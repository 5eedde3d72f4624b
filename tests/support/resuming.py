"""The parts of short scripts that are launched more than once."""

import torch
from torch import nn

import treadle
import treadle.torch

from tests.support.compare import assert_same_weights
from tests.support.models import points, squared_error

X, _ = points(20)
Y = X.prod(1, keepdim=True).tanh()


def mlp(*middle):
    treadle.seed(0)
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 1))


def run_for(model, directory=None, loss=squared_error, *, learner=None, optimizer=None, **options):
    """Four steps an epoch."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    options = {"train": treadle.Batches((X, Y), 5), "sinks": [], **options}
    made = treadle.torch.Learner(model, optimizer, loss, **(learner or {}))
    return treadle.Run(made, directory=directory, **options)


def assert_resumes(script, directory, stops=(3, 6), total=10, **fit):
    """`script(directory)` gives (model, run). Stopped and launched again, it ends the same."""
    whole, run = script(None)
    run.fit(steps=total, **fit)
    for steps in (*stops, total):
        model, run = script(directory)
        run.fit(steps=steps, **fit)
    assert_same_weights(model, whole)


def batches_of(data, directory=None, *, run=None, **limits):
    """What training is given, as lists."""
    given = []
    learner = treadle.Function(lambda batch: given.append(batch.tolist()))
    treadle.Run(learner, data, directory=directory, sinks=[], **(run or {})).fit(**limits)
    return given
