"""Small problems, and runs over them."""

import random

import numpy as np
import torch
from torch import nn

import treadle
import treadle.torch


def squared_error(model, batch):
    x, y = batch
    return nn.functional.mse_loss(model(x), y)


def one_variable(loss_fn=squared_error, *, lr=0.001, learner=None, **options):
    """x = y = 1 and one weight from 0: after n steps it is 1 - 0.998**n. Returns (run, model)."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    extra = learner(optimizer) if callable(learner) else learner or {}
    data = treadle.Batches((torch.ones(64, 1), torch.ones(64, 1)), batch_size=4)
    options = {"train": data, "valid": data, "sinks": [], **options}
    return treadle.Run(treadle.torch.Learner(model, optimizer, loss_fn, **extra), **options), model


def points(count=22, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    return x, (x[:, 0] + x[:, 1] > 0).long()


class Augmented:
    """Draws from all three global generators for every sample."""

    def __init__(self, count=22, seed=0):
        self.x, self.y = points(count, seed)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        noise = torch.randn(4) + np.random.rand() + random.random()
        return self.x[index] + 0.1 * noise, self.y[index]


def network(seed=0, width=8):
    """It has buffers, and draws random numbers."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 2)
    )


def classify(model, batch):
    x, y = batch
    logits = model(x)
    accuracy = (logits.argmax(-1) == y).float().mean()
    return treadle.Loss(nn.functional.cross_entropy(logits, y), metrics={"accuracy": accuracy})


def noisy(directory=None, *, model=None, loss_fn=classify, lr=0.01, learner=None, **options):
    """Four steps an epoch, with everything that a resume could get wrong. Returns (run, model)."""
    model = network() if model is None else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    extra = learner(optimizer) if callable(learner) else learner
    if extra is None:
        extra = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5), "clip_norm": 1}
    options = {
        "train": treadle.Batches(Augmented(), batch_size=6),
        "valid": treadle.Batches(Augmented(11, seed=1), batch_size=4),
        "sinks": [],
        **options,
    }
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **extra)
    return treadle.Run(learner, directory=directory, **options), model


class Counter:
    """Something to track."""

    def __init__(self, value=0):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Recorder(treadle.Sink):
    def __init__(self):
        self.rows, self.notes, self.epochs = [], [], []

    def write(self, row):
        self.rows.append(row)

    def epoch(self, summary):
        self.epochs.append(summary)

    def note(self, text):
        self.notes.append(text)
