"""DIRECTORY MODE: trains sparse, unused, rarely used and twice-used parameters."""

import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import treadle
import treadle.torch


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 600, sparse=True)
        self.rare, self.never = nn.Linear(600, 1), nn.Linear(1, 1)
        self.twice = nn.Linear(600, 600)  # large enough for a bucket of its own
        self.register_buffer("running_list", torch.zeros(0))

    def forward(self, index):
        self.running_list = torch.cat([self.running_list, index[index > 3]])
        x = self.table(index)
        for _ in range(2):
            x = checkpoint(self.twice, x, use_reentrant=True).tanh()
        return x.mean(1) + (self.rare(x)[:, 0] if 5 in index else 0)


def loss_fn(model, index):
    weights = (index > 1) * index  # The first micro-batch has weight 0, and a mean of NaN.
    return treadle.Loss((model(index) ** 2 * weights).sum() / weights.sum(), weights.sum())


torch.manual_seed(0)
model = Awkward()
rest = [p for name, p in model.named_parameters() if "table" not in name]
SGD = torch.optim.SGD
optimizers = [SGD(model.table.parameters(), 0.1), SGD(rest, 0.01, 0.9, weight_decay=0.1)]
data = treadle.Batches(torch.arange(7), 6, micro_batch_size=2, shuffle=False)
learner = treadle.torch.Learner(model, optimizers, loss_fn)
treadle.Run(learner, data, directory=sys.argv[1], exact=sys.argv[2] == "exact").fit(epochs=3)
print(model.table.weight.grad.is_sparse, model.never.weight.grad, model.running_list.tolist())
print(model.twice.weight.sum().item())
