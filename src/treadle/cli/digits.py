"""The demo's training script: `python -m treadle.cli.digits DIRECTORY`.

The images are the UCI handwritten digits of Alpaydin and Kaynak, as scikit-learn bundles them.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import treadle
import treadle.torch

EPOCHS = 30


def loss_fn(model: nn.Module, batch: Any) -> treadle.Loss:
    images, labels = batch
    if model.training:
        images = images + 0.1 * torch.randn_like(images)
    logits = model(images)
    accuracy = (logits.argmax(-1) == labels).float().mean()
    return treadle.Loss(nn.functional.cross_entropy(logits, labels), metrics={"accuracy": accuracy})


def train(directory: Path, sinks: list[treadle.Sink] | None = None) -> dict[str, Any]:
    """Start or resume the run, and return its metrics on images that it never saw."""
    torch.set_num_threads(1)
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32").reshape(-1, 1, 8, 8)
    rest, test = train_test_split(
        range(len(labels)), test_size=0.2, stratify=labels, random_state=0
    )
    fit, valid = train_test_split(rest, test_size=0.1, stratify=labels[rest], random_state=0)

    treadle.seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(512, 10)),
    )
    batches = treadle.Batches((images[fit], labels[fit]), batch_size=32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, batches.total_steps(EPOCHS))
    run = treadle.Run(
        treadle.torch.Learner(model, optimizer, loss_fn, scheduler=scheduler),
        train=batches,
        valid=treadle.Batches((images[valid], labels[valid]), batch_size=256),
        directory=directory,
        sinks=sinks,
    )
    run.fit(epochs=EPOCHS, validate=treadle.every(epochs=5), checkpoint=treadle.every(steps=100))
    return run.evaluate(treadle.Batches((images[test], labels[test]), batch_size=256))


if __name__ == "__main__":
    # The demo reads these rows to pick its moment.
    train(Path(sys.argv[1]), [treadle.Console("json", file=sys.stdout)] if sys.argv[2:] else None)
