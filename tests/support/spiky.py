"""A regression whose batches are poisoned at chosen steps."""

import torch
from torch import nn

import treadle
import treadle.torch

BATCH = 16


def spiky(directory, poisoned=(), *, by=300.0, steps=260, optimizer=None, train=None, **options):
    """Returns (run, model). The poisoned steps' targets are `by` too high."""
    torch.manual_seed(0)
    x = torch.randn(steps * BATCH + 64, 4)
    y = x.sum(1, keepdim=True) + 0.1 * torch.randn(len(x), 1)
    for step in poisoned:
        y[(step - 1) * BATCH : step * BATCH] += by
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.01), nn.Linear(16, 1))
    made = (optimizer or (lambda weights: torch.optim.Adam(weights, 0.02)))(model.parameters())
    loss_fn, clip_norm = options.pop("loss_fn", squared_error), options.pop("clip_norm", None)
    learner = treadle.torch.Learner(model, made, loss_fn, clip_norm=clip_norm)
    data = (x[:-64], y[:-64])
    train = train(data) if train else treadle.Batches(data, BATCH, shuffle=False)
    valid = treadle.Batches((x[-64:], y[-64:]), 64)
    options = {"sinks": [], **options}
    return treadle.Run(learner, train, valid, directory=directory, **options), model


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])
