"""ACTION...: on a disk and in a store, trains under FSDP2 or resumes, and prints what it hashed."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

import treadle
import treadle.torch
from treadle.storage.fs import files

from tests.support import stores

os.environ[stores.VARIABLE] = str(Path("store").resolve())
warnings.filterwarnings("ignore", r"\[(checkpoint-damaged|idle-processes)\]")
treadle.torch.setup()
rank, hashed, describe = int(os.environ["RANK"]), [], files.describe


def noted(path):
    hashed.append(path.stem)
    size, checksum = describe(path)
    return size + (action == "misread" and rank == 1), checksum


def resumed(directory):
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(2, 6))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    learner = treadle.torch.Learner(model, optimizer, lambda model, x: model(x).square().mean())
    data = treadle.Batches(torch.ones(12, 2), 6, micro_batch_size=2)
    return treadle.Run(learner, data, directory=directory, sinks=[]), model


files.describe = noted
for directory, folder in (("run", "run"), ("strict://run", "store/run")):
    for action in sys.argv[1:]:
        if action == "damage" and rank == 0:
            shard = max(Path(folder).glob("checkpoints/step-*/shard-00001.safetensors"))
            shard.write_bytes(shard.read_bytes()[:-1] + b"?")
        hashed.clear()
        try:
            run, model = resumed(directory)
        except treadle.StorageError as error:
            print(json.dumps(str(error)))
            continue
        shards = sorted(name for name in hashed if name.startswith("shard"))
        weights = []
        for _ in range(2 * (action == "train")):
            run.train(1)
            run.checkpoint()
            weights.append(model.weight.full_tensor().tolist())
        print(json.dumps(weights or [run.step, shards, model.weight.full_tensor().tolist()]))
