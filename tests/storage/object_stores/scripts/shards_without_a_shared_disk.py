"""ADDRESS DIRECTORY VARIABLES: a sharded run, resumed at ADDRESS and unbroken in DIRECTORY."""

import json
import os
import sys
import tempfile

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import treadle
import treadle.torch

from tests.support.models import noisy


def train(directory, steps):
    tempfile.tempdir = tempfile.mkdtemp(dir=os.path.dirname(sys.argv[2]))
    os.chdir(tempfile.tempdir)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 2))
    model.table = nn.Parameter(torch.rand(129, 128), requires_grad=False)
    fully_shard(model)
    run, _ = noisy(directory, model=model, keep=1)
    run.fit(steps=steps, best=treadle.maximize("valid/loss"))
    run.checkpoint()
    with run.best_weights():
        print(run.resumed, model[0].weight.full_tensor().tolist())
    assert not [name for name in os.listdir() if name.startswith("treadle")]
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


os.environ.update(json.loads(sys.argv[3]))
treadle.torch.setup()
train(sys.argv[1], 4)
torch.save(train(sys.argv[1], 8), sys.argv[2] + os.environ["RANK"])
train(sys.argv[2], 8)
