"""A step on two processes: Treadle, with and without `exact=True`, against a plain DDP loop.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.two_processes

All three train the same transformer on the same micro-batches, in interleaved rounds. Treadle
runs with a directory and its history.
"""

import argparse
import contextlib
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import treadle
import treadle.torch
from benchmarks import tables
from benchmarks.timing import in_stretches

VOCABULARY, LENGTH, WIDTH, MICRO_BATCH = 256, 128, 128, 8


def build(device):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), encoder, nn.Linear(WIDTH, VOCABULARY))
    return model.to(device), torch.optim.AdamW(model.parameters())


def loss_fn(model, tokens):
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def plain_loop(tokens, accumulate, device):
    model, optimizer = build(device)
    model = DistributedDataParallel(model)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            for left in reversed(range(accumulate)):
                batch = tokens[torch.randint(len(tokens), (MICRO_BATCH,))].to(device)
                with model.no_sync() if left else contextlib.nullcontext():
                    (loss_fn(model, batch) / accumulate).backward()
            optimizer.step()

    return train


def treadle_run(tokens, accumulate, device, directory, *, exact):
    size = MICRO_BATCH * accumulate * dist.get_world_size()
    data = treadle.Batches(tokens, size, micro_batch_size=MICRO_BATCH, drop_last=True)
    learner = treadle.torch.Learner(*build(device), loss_fn)
    return treadle.Run(learner, data, directory=directory, exact=exact, sinks=[]).train


def to_the_end(train, device):
    """A stretch lasts until every process and its device are done."""

    def train_and_wait(steps):
        train(steps)
        if device.type != "cpu":
            torch.accelerator.synchronize()
        dist.barrier()

    return train_and_wait


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20, help="steps in a round")
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches per process")
    options = parser.parse_args()
    device = treadle.torch.setup()
    tokens = torch.randint(VOCABULARY, (4096, LENGTH + 1), generator=torch.Generator())
    with tempfile.TemporaryDirectory() as scratch:
        shared = [scratch]
        dist.broadcast_object_list(shared)
        common = (tokens, options.accumulate, device)
        loops = {
            "DDP loop": plain_loop(*common),
            "Treadle": treadle_run(*common, f"{shared[0]}/plain", exact=False),
            "Treadle, exact": treadle_run(*common, f"{shared[0]}/exact", exact=True),
        }
        loops = {name: to_the_end(train, device) for name, train in loops.items()}
        times = in_stretches("Two processes", loops, options.steps, options.rounds)
    if dist.get_rank() == 0:
        print(tables.times_table(times))


if __name__ == "__main__":
    main()
