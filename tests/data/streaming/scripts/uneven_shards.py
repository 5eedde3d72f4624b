"""Trains on a stream of uneven shards. Arguments: directory, variant, step to be killed at."""

import json
import os
import signal
import sys

import torch
from torch.distributed.fsdp import fully_shard

import treadle
import treadle.torch

directory, variant, kill_at = sys.argv[1], sys.argv[2], int(sys.argv[3])
RANK = int(os.environ["RANK"])
read = set()


def shard(number):
    def samples(epoch):
        if variant == "failing" and number == 3:
            raise KeyError("no such file")
        # The first reader runs dry first, which leaves the first micro-batch empty.
        for place in range(1 + number % 4 * 2):
            read.add(number)
            yield torch.rand(3), 100 * number + place

    return samples


def loss(model, batch):
    return treadle.Loss(model(batch[0]).square().mean(), metrics={"ids": treadle.Collect(batch[1])})


shards = [shard(number) for number in range(8)]
if variant == "reversed" and RANK:
    shards.reverse()
if variant == "split":
    shards = [shard(number)(0) for number in range(16)[RANK::2]]
treadle.torch.setup()
treadle.seed(0)
model = torch.nn.Linear(3, 2)
if variant == "sharded":
    fully_shard(model)
workers = 2 if variant == "workers" else 0
options = {"batch_size": 8, "micro_batch_size": 2, "readers": 4, "workers": workers}
run = treadle.Run(
    treadle.torch.Learner(model, torch.optim.SGD(model.parameters(), 0.1), loss),
    treadle.Stream(*shards, shuffle_buffer=3, **options),
    directory=directory,
    exact=variant != "sharded",
    sinks=[],
)
if kill_at:
    run.on("checkpoint")(lambda run: None)
    run.on("step", once=kill_at)(lambda run: os.kill(os.getpid(), signal.SIGKILL))
run.fit(epochs=2, checkpoint=treadle.every(steps=1), validate=None)
trained_on = sorted(read)
seen = run.evaluate(treadle.Stream(*shards, **options))["test/ids"].tolist()
print(json.dumps({"read": trained_on, "validated": seen}))
