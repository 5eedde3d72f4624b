"""DIRECTORY: trains in and out of DDP, and compares the weights with a plain DDP loop's."""

import sys

import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import treadle
import treadle.torch

from tests.support.models import classify, network, points

treadle.torch.setup()
x, y = points(24)


def build():
    model = network()
    model[3] = torch.nn.Identity()
    return model, torch.optim.Adam(model.parameters(), 0.01)


for steps, wrap in ((2, DDP), (4, lambda model: model), (6, DDP)):
    model, optimizer = build()
    learner = treadle.torch.Learner(wrap(model), optimizer, classify)
    run = treadle.Run(learner, treadle.Batches((x, y), 8), directory=sys.argv[1])
    run.fit(steps=steps)

expected, optimizer = build()
wrapped = DDP(expected)
for step in range(1, 7):
    rows = run.samples(step)[torch.distributed.get_rank()]
    optimizer.zero_grad()
    classify(wrapped, (x[rows], y[rows])).value.backward()
    optimizer.step()
if run.is_main:
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
