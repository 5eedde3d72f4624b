"""The models and data that every trainer gets."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset

BATCH, STEPS_PER_EPOCH, EPOCHS, RATE, DROPOUT = 8, 8, 3, 0.05, 0.25
VALID_BATCH = 9
"""For each process. Two then get as many batches each, however the 101 samples are dealt out."""
IGNORED = -100


@dataclass(frozen=True)
class Job:
    """Cadences count steps for saving and epochs for validating. `BATCH` is over all processes."""

    directory: Path
    careful: bool
    noisy: bool = True
    save_every: int | None = None
    validate_every: int | None = None
    processes: int = 1


def _normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Points(Dataset):
    """With `noisy`, a sample is augmented from PyTorch's global generator, as torchvision does."""

    def __init__(self, count, noisy=False):
        self.x = _normal(count, 8, seed=count)
        self.y = self.x[:, :1] * self.x[:, 1:2] + self.x[:, 2:3]
        self.noisy = noisy

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        return x + 0.1 * torch.randn(8) if self.noisy else x, self.y[index]


SAMPLES = BATCH * STEPS_PER_EPOCH
VALID = Points(101)

_INPUTS, _TARGETS = torch.randint(10, (2, 2, 90), generator=torch.Generator().manual_seed(0))
_TARGETS[0, 10:] = IGNORED
TOKENS = list(zip(_INPUTS, _TARGETS, strict=True))
"""Two sequences, of 10 and 90 tokens. Each is a micro-batch."""


def network(noisy=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(DROPOUT * noisy), nn.Linear(16, 1))


def bigram():
    return nn.Embedding.from_pretrained(_normal(10, 10, seed=0), freeze=False)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9)


def token_loss(logits, targets, reduction="mean"):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction=reduction)


def weights(model):
    return [each.detach().numpy().copy() for each in model.parameters()]


def true_error():
    with torch.no_grad():
        return float(nn.functional.mse_loss(network()(VALID.x), VALID.y))


def true_step():
    """The weights after a step on all 100 tokens as one batch."""
    model = bigram()
    token_loss(model(_INPUTS), _TARGETS).backward()
    sgd(model).step()
    return weights(model)
