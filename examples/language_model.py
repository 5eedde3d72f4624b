"""Pre-train a byte-level transformer on a mixture of Python's own code and prose.

    python examples/language_model.py --small
    torchrun --nproc-per-node 4 examples/language_model.py

Kill it at any time. The same command goes on, and ends with the same bits.
"""

import argparse
import math
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn

import treadle
import treadle.text
import treadle.torch

START = 256
"""The token before a document's first byte."""
IGNORED = -100
"""The label of what is not to be predicted, which `cross_entropy` leaves out."""
HEADS = 4
WEIGHTS = {"code": 0.85, "prose": 0.15}


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    context: int
    batch_size: int
    micro_batch_size: int
    bytes_per_file: int | None
    steps: int
    warm_up: int
    lr: float


FULL = Size(256, 4, 512, 64, 8, bytes_per_file=None, steps=2000, warm_up=200, lr=2e-3)
SMALL = Size(32, 1, 64, 16, 4, bytes_per_file=400, steps=100, warm_up=10, lr=1e-2)


def read_corpora(size):
    """The corpora to train on, and those to validate on: held-out files, and another style."""
    root = Path(sysconfig.get_path("stdlib"))
    code = [path.read_bytes() for path in sorted(root.glob("*.py"))]
    prose = [topics[name].encode() for name in sorted(topics)]
    asyncio = [path.read_bytes() for path in sorted(root.glob("asyncio/*.py"))]
    train = {"code": code, "prose": prose}
    train = {name: [f for n, f in enumerate(files) if n % 20] for name, files in train.items()}
    valid = {"modules": code[::20], "prose": prose[::20], "asyncio": asyncio}
    return ({name: packed(files, size) for name, files in part.items()} for part in (train, valid))


def packed(files, size):
    """Each file is a document. They are joined, and cut into blocks that fill the context."""
    texts = (np.frombuffer(file[: size.bytes_per_file], np.uint8) for file in files)
    return treadle.text.Packed([np.append(START, text) for text in texts], size.context)


class Transformer(nn.Module):
    def __init__(self, size):
        super().__init__()
        width = size.width
        self.tokens = nn.Embedding(START + 1, width)
        self.places = nn.Embedding(size.context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, HEADS, 4 * width, dropout=0.1, batch_first=True, norm_first=True
            )
            for _ in range(size.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, inputs, positions):
        hidden = self.tokens(inputs) + self.places(positions)
        # A token sees only those before it in its own document, which began at position 0.
        places = torch.arange(inputs.shape[1], device=inputs.device)
        back = places[:, None] - places
        unseen = ((back < 0) | (back > positions[:, :, None])).repeat_interleave(HEADS, 0)
        for layer in self.layers:
            hidden = layer(hidden, unseen)
        return self.head(hidden)


def loss_fn(model, batch):
    logits = model(batch["input_ids"], batch["position_ids"])[:, :-1]
    targets = batch["labels"][:, 1:]
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    tokens = (targets != IGNORED).sum()
    perplexity = treadle.Mean(loss, tokens).map(math.exp)
    return treadle.Loss(loss, weight=tokens, metrics={"perplexity": perplexity})


def make_optimizer(model, size):
    def warm_up_then_decay(done):
        progress = (done + 1) / size.warm_up
        return min(progress, progress**-0.5)

    optimizer = torch.optim.AdamW(model.parameters(), lr=size.lr, betas=(0.9, 0.98))
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay)


def make_learner(model, size, loss=loss_fn):
    optimizer, scheduler = make_optimizer(model, size)
    return treadle.torch.Learner(model, optimizer, loss, scheduler=scheduler, clip_norm=1.0)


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
    train, valid = read_corpora(size)
    sizes = {"batch_size": size.batch_size, "micro_batch_size": size.micro_batch_size}
    run = treadle.Run(
        make_learner(Transformer(size).to(device), size),
        train=treadle.Mix(train, WEIGHTS, **sizes),
        valid={name: treadle.Batches(blocks, **sizes) for name, blocks in valid.items()},
        directory=args.directory or f"runs/language-model{'-small' if args.small else ''}",
        exact=args.exact,
    )
    result = run.fit(
        steps=size.steps if args.steps is None else args.steps,
        validate=treadle.every(steps=2 * size.warm_up),
        checkpoint=treadle.every(steps=args.checkpoint_every),
        best=treadle.minimize("modules/loss"),
        recover=treadle.Rollback(),
    )
    if run.is_main:
        for name in (*(f"{each}/perplexity" for each in valid), "time/tokens_per_second"):
            if name in result.metrics:
                print(f"{name}: {result.metrics[name]:,.2f}")


if __name__ == "__main__":
    main()
