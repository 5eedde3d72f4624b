"""DIRECTORY FILE: trains a sharded model with tied weights, and saves it whole in FILE too."""

import sys

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import treadle
import treadle.torch

from tests.support.models import noisy

treadle.torch.setup()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 2))
model[2].weight = model[1].weight
fully_shard(model)
run, _ = noisy(sys.argv[1], model=model, valid=None)
run.fit(steps=2)
whole = {name: value.full_tensor() for name, value in model.state_dict().items()}
if run.is_main:
    torch.save(whole, sys.argv[2])
