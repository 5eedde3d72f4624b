"""A two-tower model, and the plain loop that keeps every micro-batch's activations."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import treadle
import treadle.torch

from tests.conformance.contract import DEVICE

_drawn = torch.Generator().manual_seed(0)
X, Y = (torch.randn(12, 4, generator=_drawn) for _ in range(2))


class Towers(nn.Module):
    """The loss has a temperature and a head of its own, and shares `shift` with the towers."""

    def __init__(self, *middle):
        super().__init__()
        torch.manual_seed(0)
        self.left = nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))
        self.right, self.head = nn.Linear(4, 3), nn.Linear(3, 3)
        self.scale, self.shift = nn.Parameter(torch.ones(1)), nn.Parameter(torch.rand(3))
        self.to(DEVICE)

    def forward(self, x, y):
        return {"left": self.left(x) + self.shift, "right": self.right(y)}


def encode(model, batch):
    return model(*batch)


def contrastive(model, encoded):
    right = encoded["right"] * model.shift
    scores = normalize(encoded["left"]) @ normalize(right).T * model.scale.exp()
    return cross_entropy(scores, torch.arange(len(scores)).to(DEVICE))


def joined(parts):
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def _batches(size):
    return zip(X.to(DEVICE).split(size), Y.to(DEVICE).split(size), strict=True)


def plain_loop(model, micro, steps=2, loss_fn=contrastive, encode=encode):
    """Its losses. The model is left with the last step's gradients."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        parts = [encode(model, part) for part in _batches(micro)]
        (loss := loss_fn(model, joined(parts))).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def run_of(model, micro, loss_fn=contrastive, encode=encode, *, exact=False, even=False, **options):
    optimizer = options.pop("optimizer", None) or torch.optim.SGD(
        model.parameters(), 0.1, foreach=False
    )
    learner = treadle.torch.Learner(model, optimizer, loss_fn, encode=encode, **options)
    train = treadle.Batches((X, Y), 12, micro_batch_size=micro, shuffle=False, even=even)
    valid = treadle.Batches((X, Y), 7, micro_batch_size=3)
    return treadle.Run(learner, train, valid, exact=exact, sinks=[])


def valid_loss(model, loss_fn=contrastive):
    """Over batches of 7 and 5."""
    with torch.no_grad():
        batches = _batches(7)
        return sum(len(x) * loss_fn(model.eval(), model(x, y)).item() for x, y in batches) / 12


def losses_of(run, steps=2):
    return [each["train/loss"] for each in run.train(steps).per_step]


def assert_same_state(model, expected, **tolerance):
    found = {k: getattr(v, "full_tensor", v.clone)() for k, v in model.state_dict().items()}
    torch.testing.assert_close(found, dict(expected.state_dict()), **tolerance)
