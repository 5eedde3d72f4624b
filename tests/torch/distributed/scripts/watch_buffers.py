"""Prints the bytes of buffers that each step broadcasts, and what the buffers hold at the end."""

import torch
import torch.distributed as dist
from torch import nn

import treadle
import treadle.torch

model = nn.Linear(1, 1)
model.register_buffer("mask", torch.ones(1 << 16, dtype=torch.bool))
model.register_buffer("table", torch.ones(10))
model.register_buffer("late", torch.zeros(2))


def loss_fn(model, x):
    if run.step == 3:
        model.late.data.add_(dist.get_rank() + 1)
    return model(x).mean()


def broadcast(tensor, *arguments, plain=dist.broadcast, **options):
    sent[run.step] += tensor.nbytes
    return plain(tensor, *arguments, **options)


learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters()), loss_fn)
run = treadle.Run(learner, treadle.Batches(torch.ones(4, 1), 4), sinks=[])
run.on("step", once=5)(lambda run: run.is_main and model.table.data.fill_(7))
sent, dist.broadcast = [0] * 6, broadcast
run.train(6)
print(sent, model.late[0].item(), model.table[0].item())
