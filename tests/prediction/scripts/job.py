"""DIRECTORY KIND [kill|fail]: predicts, and prints the samples that this process was given."""

import os
import signal
import sys

import torch
from torch.distributed.fsdp import fully_shard

import treadle
import treadle.torch

directory, kind, *fault = sys.argv[1:]
treadle.torch.setup()
model = torch.nn.Linear(1, 2, bias=False)
model.weight.data = torch.tensor([[2.0], [3.0]])
if kind == "sharded" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
    fully_shard(model)


def fn(model, x):
    if "kill" in fault and x.max() >= 30:
        os.kill(os.getpid(), signal.SIGKILL)
    if "fail" in fault and 27 in x:
        raise ValueError("a bad sample")
    print(*x.int().flatten().tolist(), flush=True)
    return {"y": model(x)}


rows = torch.arange(41.0)[:, None]
data = treadle.Stream([*rows], batch_size=4) if kind == "stream" else treadle.Batches(rows, 4)
treadle.predict(fn, data, directory=directory, model=model)
