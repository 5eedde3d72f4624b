"""Prints the bytes of buffers that each step broadcasts, and what the buffers hold at the end."""

from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import treadle
import treadle.torch
from treadle.torch.distributed import replicas

model = nn.Linear(1, 1)
model.register_buffer("mask", torch.ones(1 << 16, dtype=torch.bool))
model.register_buffer("table", torch.ones(10))
model.register_buffer("late", torch.zeros(2))


def loss_fn(model, x):
    if run.step == 3:
        model.late.data.add_(dist.get_rank() + 1)
    if run.step == 5 and run.is_main:
        model.mask.data.zero_()
    return model(x).mean()


def broadcast(tensors, source, plain=replicas.broadcast):
    sent[run.step] += sum(tensor.nbytes for tensor in tensors)
    return plain(tensors, source)


learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters()), loss_fn)
run = treadle.Run(learner, treadle.Batches(torch.ones(4, 1), 4), sinks=[])
run.on("step", once=5)(lambda run: run.is_main and model.table.data.fill_(7))
sent = [0] * 6
with mock.patch.object(replicas, "broadcast", broadcast):
    run.train(6)
print(sent, model.late[0].item(), model.table[0].item(), model.mask.any().item())


def registering(model, x):
    """Only the first process has a micro-batch, and so makes the table."""
    model.register_buffer("lazy", torch.ones(1), persistent=False)
    return model(x).mean()


model = nn.Linear(1, 1, bias=False)
model.register_buffer("constant", torch.ones(1))
nn.init.zeros_(model.weight)
learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters(), 1), registering)
run = treadle.Run(learner, treadle.Batches(torch.ones(1, 1), 1), sinks=[])
for _ in range(3):
    run.train(1)
assert model.weight.item() == -3, model.weight
