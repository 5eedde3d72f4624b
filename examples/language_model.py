"""Train a byte-level transformer on the source of Python's standard library.

    python examples/language_model.py --small
    torchrun --nproc-per-node 4 examples/language_model.py

Kill it at any time. The same command goes on, and ends with the same bits.
"""

import argparse
import math
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

import treadle
import treadle.text
import treadle.torch

START = 256
"""The token before a sample's first byte."""
IGNORED = -100
"""The target at padded places, which `cross_entropy` leaves out."""


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    context: int
    max_tokens: int
    accumulate: int
    bytes_per_file: int | None
    steps: int
    warm_up: int
    lr: float


FULL = Size(256, 4, 512, 4096, 8, bytes_per_file=None, steps=2000, warm_up=200, lr=2e-3)
SMALL = Size(32, 1, 64, 256, 4, bytes_per_file=400, steps=100, warm_up=10, lr=1e-2)


def read_corpus(size):
    """Samples to train on, those of held-out modules, and those of a package of another style."""
    root = Path(sysconfig.get_path("stdlib"))
    modules = sorted(root.glob("*.py"))
    files = {
        "train": [path for number, path in enumerate(modules) if number % 20],
        "modules": modules[::20],
        "asyncio": sorted(root.glob("asyncio/*.py")),
    }
    return {name: paragraphs(paths, size) for name, paths in files.items()}


def paragraphs(paths, size):
    """The text between blank lines, in pieces that fit the model's context."""
    return [
        np.frombuffer(paragraph[start : start + size.context], np.uint8)
        for path in paths
        for paragraph in path.read_bytes()[: size.bytes_per_file].split(b"\n\n")
        for start in range(0, len(paragraph), size.context)
    ]


def collate(samples):
    inputs = [np.concatenate([[START], sample[:-1]]) for sample in samples]
    return treadle.text.pad(inputs), treadle.text.pad(samples, IGNORED)


def make_batches(samples, size):
    lengths = [len(sample) for sample in samples]
    return treadle.TokenBatches(
        samples, lengths, size.max_tokens, accumulate=size.accumulate, collate=collate
    )


class Transformer(nn.Module):
    def __init__(self, size):
        super().__init__()
        width = size.width
        self.tokens = nn.Embedding(START + 1, width)
        self.places = nn.Embedding(size.context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, dropout=0.1, batch_first=True, norm_first=True
            )
            for _ in range(size.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, inputs):
        length = inputs.shape[1]
        hidden = self.tokens(inputs) + self.places.weight[:length]
        # Padding is on the right, so the causal mask already hides it from every real token.
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=inputs.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def loss_fn(model, batch):
    inputs, targets = batch
    loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    tokens = (targets != IGNORED).sum()
    perplexity = treadle.Mean(loss, tokens).map(math.exp)
    return treadle.Loss(loss, weight=tokens, metrics={"perplexity": perplexity})


def make_learner(model, size):
    def warm_up_then_decay(done):
        progress = (done + 1) / size.warm_up
        return min(progress, progress**-0.5)

    optimizer = torch.optim.AdamW(model.parameters(), lr=size.lr, betas=(0.9, 0.98))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay)
    return treadle.torch.Learner(model, optimizer, loss_fn, scheduler=scheduler, clip_norm=1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", help="where the run is stored")
    parser.add_argument("--steps", type=int, help="the total for the run")
    parser.add_argument("--small", action="store_true", help="a tiny model and corpus")
    parser.add_argument("--exact", action="store_true", help="same bits on any process count")
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    args = parser.parse_args()
    size = SMALL if args.small else FULL

    device = treadle.torch.setup()
    treadle.seed(0)
    data = {name: make_batches(samples, size) for name, samples in read_corpus(size).items()}
    run = treadle.Run(
        make_learner(Transformer(size).to(device), size),
        train=data.pop("train"),
        valid=data,
        directory=args.directory or f"runs/language-model{'-small' if args.small else ''}",
        exact=args.exact,
    )
    result = run.fit(
        steps=size.steps if args.steps is None else args.steps,
        validate=treadle.every(steps=2 * size.warm_up),
        checkpoint=treadle.every(steps=args.checkpoint_every),
        best=treadle.minimize("modules/loss"),
    )
    if run.is_main:
        for name in ("modules/perplexity", "asyncio/perplexity", "time/tokens_per_second"):
            if name in result.metrics:
                print(f"{name}: {result.metrics[name]:,.2f}")


if __name__ == "__main__":
    main()
