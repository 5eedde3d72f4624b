"""The weights equal those of a loop that uses nothing of Treadle's, bit for bit."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import treadle
import treadle.torch

from tests.support import compare
from tests.support.models import points

X, Y = points(22)
IN_ORDER = [slice(start, start + 6) for start in range(0, 22, 6)]


def model_with_buffers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


def loss_fn(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def fitted(model, optimizer, *, shuffle=False, **options):
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
    data = treadle.Batches((X, Y), 6, shuffle=shuffle)
    run = treadle.Run(learner, data, data, sinks=[])
    run.fit(epochs=3)
    return run


def test_with_shuffling_clipping_and_a_scheduler():
    def parts(model):
        groups = [{"params": model[3].parameters(), "lr": 0.02}, {"params": model[:3].parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        return optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)

    model, expected = model_with_buffers(), model_with_buffers()
    optimizer, scheduler = parts(model)
    run = fitted(model, optimizer, scheduler=scheduler, clip_norm=0.5, shuffle=True)
    optimizer, scheduler = parts(expected)
    for step in range(1, 13):
        (rows,) = run.samples(step)
        optimizer.zero_grad()
        loss = loss_fn(expected, (X[rows], Y[rows]))
        loss.backward()
        norm = nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    compare.assert_same_weights(model, expected)
    assert (run.metrics["train/loss"], run.metrics["train/grad_norm"]) == (loss.item(), norm.item())


def test_with_two_optimizers_and_a_scheduler_per_epoch():
    def parts(model):
        first = torch.optim.SGD(model[:2].parameters(), 0.1, momentum=0.9)
        return [first, torch.optim.Adam(model[2:].parameters())], lr_scheduler.StepLR(first, 1)

    model, expected = model_with_buffers(), model_with_buffers()
    optimizers, scheduler = parts(model)
    fitted(model, optimizers, scheduler=treadle.per_epoch(scheduler))
    optimizers, scheduler = parts(expected)
    for _ in range(3):
        for rows in IN_ORDER:
            expected.zero_grad()
            loss_fn(expected, (X[rows], Y[rows])).backward()
            for optimizer in optimizers:
                optimizer.step()
        scheduler.step()
    compare.assert_same_weights(model, expected)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_with_mixed_precision(precision, dtype):
    model, expected = model_with_buffers(), model_with_buffers()
    model[1], expected[1] = nn.Identity(), nn.Identity()
    fitted(model, torch.optim.SGD(model.parameters(), 0.1), precision=precision)
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    scaler = torch.GradScaler("cpu", enabled=precision == "fp16")
    for rows in IN_ORDER * 3:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = loss_fn(expected, (X[rows], Y[rows]))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    compare.assert_same_weights(model, expected)


def test_with_an_optimizer_that_needs_a_closure():
    model = nn.Linear(4, 2)
    expected = copy.deepcopy(model)
    fitted(model, torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3))
    optimizer = torch.optim.LBFGS(expected.parameters(), 0.1, max_iter=3)
    for rows in IN_ORDER * 3:

        def closure(rows=rows):
            optimizer.zero_grad()
            loss = loss_fn(expected, (X[rows], Y[rows]))
            loss.backward()
            return loss

        optimizer.step(closure)
    compare.assert_same_weights(model, expected)


def test_alternating_two_learners():
    def build():
        torch.manual_seed(0)
        pair = nn.ModuleDict({"d": nn.Linear(4, 1), "g": nn.Linear(4, 4)})
        return pair, {name: torch.optim.Adam(pair[name].parameters(), 0.01) for name in pair}

    def losses(pair):
        return {
            "d": lambda _, batch: (pair.d(pair.g(batch[0])) - pair.d(batch[0])).tanh().mean(),
            "g": lambda _, batch: -pair.d(pair.g(batch[0])).mean(),
        }

    pair, optimizers = build()
    learners = {n: treadle.torch.Learner(pair[n], optimizers[n], losses(pair)[n]) for n in pair}
    data = treadle.Batches((X, Y), 6, shuffle=False)
    treadle.Run(treadle.Alternate(learners, repeat={"d": 2}), data, sinks=[]).fit(epochs=2)
    expected, optimizers = build()
    for rows in IN_ORDER * 2:
        for name in "ddg":
            expected.zero_grad()
            losses(expected)[name](None, (X[rows],)).backward()
            optimizers[name].step()
    compare.assert_same_weights(pair, expected)
