"""Tasks that fit a line, for YAML files to name."""

from dataclasses import dataclass, field
from typing import Literal

import torch

import treadle
import treadle.torch

X = torch.linspace(-1, 1, 32)[:, None]


@dataclass(frozen=True)
class Optimizer:
    name: Literal["SGD", "Adam"] = "SGD"
    lr: float = 0.1


@dataclass(frozen=True)
class Data:
    batch_size: int = 8
    workers: int = 0
    notes: dict[str, str] = field(default_factory=dict)


def loss_fn(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def line(optimizer: Optimizer, data: Data, fit, decay: bool = False):
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))
    made = getattr(torch.optim, optimizer.name)(model.parameters(), lr=optimizer.lr)
    scheduler = torch.optim.lr_scheduler.LinearLR(made, 1, 0.1, fit.steps) if decay else None
    batches = treadle.Batches((X, 3 * X), data.batch_size, micro_batch_size=4)
    learner = treadle.torch.Learner(model, made, loss_fn, scheduler=scheduler)
    return treadle.Task(learner, batches, treadle.Batches((X, 3 * X), 32))


def spiking(optimizer: Optimizer):
    """The batch of step 80 has targets that are far off."""
    x = torch.randn(1200, 1)
    y = 3 * x + 0.1 * torch.randn(1200, 1)
    y[790:800] = 1e4
    model = torch.nn.Linear(1, 1)
    learner = treadle.torch.Learner(
        model, torch.optim.SGD(model.parameters(), optimizer.lr), loss_fn
    )
    return treadle.Task(
        learner, treadle.Batches((x, y), 10, shuffle=False), treadle.Batches((X, 3 * X), 32)
    )
