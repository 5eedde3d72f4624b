"""Sets the learning rate from an iterator that no checkpoint holds."""

import torch

import treadle
import treadle.torch

treadle.seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rates = iter([0.9**step for step in range(100)])
learner = treadle.torch.Learner(model, optimizer, lambda m, x: m(x).square().mean())
run = treadle.Run(learner, treadle.Batches(torch.ones(4, 1), 2), directory="mine")
run.on("step")(lambda run: optimizer.param_groups[0].update(lr=next(rates)))
while True:
    run.train(3)
