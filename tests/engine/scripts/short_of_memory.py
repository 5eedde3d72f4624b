"""DIRECTORY SIZE [fsdp]: the second process has room for only four samples."""

import os
import sys

import torch
from torch.distributed.fsdp import fully_shard

import treadle
import treadle.torch

from tests.support.models import Augmented, classify, network, noisy

directory, size, *sharded = sys.argv[1:]
size = size if size == "auto" else int(size)
treadle.torch.setup()


def loss(model, batch):
    if os.environ["RANK"] == "1" and len(batch[0]) > 4:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return classify(model, batch)


data = treadle.Batches(Augmented(48), 16, micro_batch_size=size)
model = fully_shard(network()) if sharded else network()
run, _ = noisy(directory, model=model, loss_fn=loss, train=data, valid=None if sharded else data)
run.fit(steps=3)
