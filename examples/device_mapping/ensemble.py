"""Several small networks, trained side by side as one model."""

import itertools

import torch
from torch import nn

import treadle

WIDTH = 96
DROPOUT = 0.1
MARGIN_WEIGHT = 3.0


class Ensemble(nn.Module):
    """Each member gives a logit for the GPU, and an estimate of how clearly it wins."""

    def __init__(self, inputs, members):
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in itertools.pairwise([inputs, WIDTH, WIDTH, 2]):
            self.weights.append(torch.randn(members, before, after) / (2 * before) ** 0.5)
            self.biases.append(torch.zeros(members, 1, after))

    def forward(self, x):
        x = x.expand(len(self.weights[0]), -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = nn.functional.dropout(x.relu(), DROPOUT, self.training) if layer else x
            x = torch.baddbmm(bias, x, weight)
        return x.unbind(-1)


def loss_fn(model, batch):
    logits, margins = model(batch["inputs"])
    loss = nn.functional.binary_cross_entropy_with_logits(logits, batch["gpu"].expand_as(logits))
    return loss + MARGIN_WEIGHT * nn.functional.smooth_l1_loss(
        margins, batch["margin"].expand_as(margins)
    )


def eval_fn(model, inputs):
    return {"p_gpu": treadle.Collect(model(inputs)[0].sigmoid().mean(0))}
