"""Trains tied weights under another wrapper at each step in `parts`, and bare in `whole`."""

import torch
from torch import nn

import treadle
import treadle.torch

from tests.support.models import noisy

treadle.torch.setup()
# It is the wrapper's names that matter here, and compiling takes seconds.
torch.compiler.set_stance("force_eager")
wrappers = [
    lambda model: model,
    lambda model: torch.compile(model, backend="eager"),
    lambda model: model,
    nn.parallel.DistributedDataParallel,
    lambda model: model,
]
for name, stages in (("parts", enumerate(wrappers, 1)), ("whole", [(5, wrappers[0])])):
    for steps, wrap in stages:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
        model[1].weight = model[0].weight
        noisy(name, model=wrap(model), valid=None)[0].fit(steps=steps)
        assert model[1].weight is model[0].weight
