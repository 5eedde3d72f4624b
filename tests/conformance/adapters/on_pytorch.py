"""The PyTorch learner."""

import importlib

import torch
from torch import nn

import treadle
import treadle.torch

from tests.conformance.contract import DEVICE, Built

VARIANTS = {"pytorch": {}, "second-device": {"TREADLE_TEST_DEVICE": "second"}}
SECOND_MOMENT = "exp_avg_sq"

if DEVICE == "second":
    importlib.import_module("tests.support.second_device")


def build(problem):
    model, dense = nn.Sequential(), {}
    for kernel, bias in problem.layers:
        if dense and problem.noisy:
            model.extend([nn.BatchNorm1d(len(kernel)), nn.Tanh(), nn.Dropout(0.25)])
        elif dense:
            model.append(nn.Tanh())
        layer = dense[len(model)] = nn.Linear(*kernel.shape, bias=bias is not None)
        layer.weight.detach().copy_(torch.from_numpy(kernel.T))
        if bias is not None:
            layer.bias.detach().copy_(torch.from_numpy(bias))
        model.append(layer)
    model.to(DEVICE)

    def loss_fn(model, batch):
        x, y, *mask = batch
        errors = (model(x) - y).square().mean(-1)
        metrics = problem.report(y) if problem.report else None
        if not problem.masked:
            return treadle.Loss(errors.mean(), metrics=metrics)
        return treadle.Loss((errors * mask[0]).sum() / mask[0].sum(), mask[0].sum(), metrics)

    def layers():
        return [(_copy(layer.weight.T), _copy(layer.bias)) for layer in dense.values()]

    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[problem.optimizer]
    optimizer = kind(model.parameters(), lr=problem.rate)
    options = {"diagnostics": problem.diagnostics}
    names = [(f"{i}.weight", None if d.bias is None else f"{i}.bias") for i, d in dense.items()]
    return Built(treadle.torch.Learner(model, optimizer, loss_fn, **options), layers, names)


def _copy(tensor):
    return None if tensor is None else tensor.detach().cpu().numpy().copy()
