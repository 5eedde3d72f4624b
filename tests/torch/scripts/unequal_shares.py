"""Prints the TorchMetrics of an epoch and a validation over `data.npz`."""

import json

import numpy as np
import torch
import torchmetrics as tm

import treadle
import treadle.torch

treadle.torch.setup()
both = tm.MetricCollection({"auroc": tm.AUROC("binary"), "f1": tm.F1Score("binary")})


def loss_fn(model, batch):
    both.update(*batch)
    return treadle.Loss(model(batch[0][:, None]).mean(), metrics={"m": both})


treadle.seed(0)
model, arrays = torch.nn.Linear(1, 1), np.load("data.npz")
# The last step has one micro-batch, so one process has none.
data = treadle.Batches((arrays["scores"], arrays["labels"]), 12, micro_batch_size=4)
learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)
run = treadle.Run(learner, data, valid=data, sinks=[])
print(json.dumps(run.train(5).metrics | run.validate().metrics))
