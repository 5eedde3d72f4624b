"""Cross-validates as one process of a job, checks the refusals, and prints the predictions."""

import os

import pytest
import torch

import treadle
import treadle.torch

x = torch.arange(6.0)[:, None]


def loss_fn(model, batch):
    return treadle.Loss(model(batch).mean(), metrics={"x": treadle.Collect(batch[:, 0])})


def train_fold(fold):
    model = torch.nn.Linear(1, 1)
    learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters()), loss_fn)
    run = treadle.Run(learner, treadle.Batches(x[fold.train], 2), directory=fold.directory)
    run.fit(steps=2)
    return run.evaluate(treadle.Batches(x[fold.test], 2))


splits = [([0, 2, 4], [5, 3, 1]), ([1, 3, 5], [0, 2, 4])]
with pytest.raises(treadle.UsageError, match="under a launcher"):
    treadle.cross_validate(train_fold, splits, directory="cv", jobs=2)
with pytest.raises(treadle.UsageError, match="different splits"):
    treadle.cross_validate(train_fold, splits[int(os.environ["RANK"]) :], directory="cv")
for fn in (train_fold, lambda fold: 1 / 0):
    result = treadle.cross_validate(fn, splits, directory="cv", allow_changes=True)
    print(result.predictions["test/x"])
with pytest.raises(treadle.UsageError, match="another experiment"):
    treadle.cross_validate(train_fold, splits, directory="cv")
