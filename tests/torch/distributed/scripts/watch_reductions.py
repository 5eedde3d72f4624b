"""Prints the size of each all-reduce of a step, and when the first layer gets its gradient."""

import torch
from torch import nn

import treadle
import treadle.torch

seen = []


class Watch(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "allreduce" in str(operation) and args[0][0].dtype == torch.float32:
            seen.append(args[0][0].numel())
        return operation(*args, **(kwargs or {}))


model = nn.Sequential(nn.Linear(2, 600, bias=False), nn.Linear(600, 600, bias=False))
model[0].weight.register_hook(lambda gradient: seen.append("first layer"))
optimizer = torch.optim.SGD(model.parameters())
learner = treadle.torch.Learner(model, optimizer, lambda model, x: model(x).mean())
run = treadle.Run(learner, treadle.Batches(torch.ones(4, 2), 4, micro_batch_size=1))
with Watch():
    run.train(1)
print(seen)
