"""Train a small Llama on the bytes of Python's manual, with tensor parallelism and FSDP2.

    torchrun --nproc-per-node 4 examples/llama.py --tensor-parallel 2

Each pair of processes splits the layers and shares its batches, and FSDP2 shards across the pairs.
Kill it at any time and run it again: under the same mesh, under another, or with plain `python`.
"""

import argparse
from contextlib import nullcontext
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional

import treadle
import treadle.torch

BYTES, HEADS = 256, 4


def rotated(x):
    """Rotary position embedding, of a tensor that is (batch, head, position, channel)."""
    length, half = x.shape[2], x.shape[3] // 2
    speeds = 10_000 ** -(torch.arange(half, device=x.device) / half)
    angles = torch.arange(length, device=x.device)[:, None] * speeds
    cos, sin, (a, b) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).type_as(x)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.head_width = width // HEADS

    def forward(self, x):
        # A process has only some of the heads, so their number is left open.
        q, k, v = (
            layer(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(width), Attention(width)
        self.feed_norm, self.feed = nn.RMSNorm(width), FeedForward(width)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed(self.feed_norm(x))


class Llama(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.table = nn.Embedding(BYTES, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, BYTES, bias=False)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.table(tokens))))


def parallelize(model, mesh):
    """Matrices are split over `tp`. Between them, each process has a part of the sequence."""
    by_position = Shard(1)
    joined = PrepareModuleInput(input_layouts=by_position, desired_input_layouts=Replicate())
    for block in model.blocks:
        plan = {
            "*_norm": SequenceParallel(),
            "attention": joined,
            "attention.[qkv]": ColwiseParallel(),
            "attention.out": RowwiseParallel(output_layouts=by_position),
            "feed": joined,
            "feed.gate": ColwiseParallel(),
            "feed.up": ColwiseParallel(),
            "feed.down": RowwiseParallel(output_layouts=by_position),
        }
        parallelize_module(block, mesh["tp"], plan)
        fully_shard(block, mesh=mesh["dp"])
    plan = {
        "table": RowwiseParallel(input_layouts=Replicate(), output_layouts=by_position),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=by_position, use_local_output=False),
    }
    parallelize_module(model, mesh["tp"], plan)
    fully_shard(model, mesh=mesh["dp"])


def loss_fn(model, batch):
    tokens = batch.long()
    logits = model(tokens[:, :-1])
    # Each process has the logits of some of the bytes, and they are never joined.
    with loss_parallel() if isinstance(logits, DTensor) else nullcontext():
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", default="runs/llama")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--tensor-parallel", type=int, default=1, choices=(1, 2, 4))
    parser.add_argument("--small", action="store_true", help="one narrow layer, and short texts")
    options = parser.parse_args()
    width, layers, length = (16, 1, 8) if options.small else (128, 4, 128)

    device = treadle.torch.setup()
    treadle.seed(0)
    model, data_mesh = Llama(width, layers).to(device), None
    if dist.is_initialized():
        shape = (dist.get_world_size() // options.tensor_parallel, options.tensor_parallel)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
        parallelize(model, mesh)
        data_mesh = mesh["dp"]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, betas=(0.9, 0.95))

    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
    rows = text.unfold(0, length + 1, length)
    run = treadle.Run(
        treadle.torch.Learner(model, optimizer, loss_fn, clip_norm=1.0, data_mesh=data_mesh),
        train=treadle.Batches(rows[32:], 16, micro_batch_size=4),
        valid=treadle.Batches(rows[:32], 32),
        directory=options.directory,
    )
    run.fit(steps=options.steps, validate=treadle.every(steps=50))


if __name__ == "__main__":
    main()
