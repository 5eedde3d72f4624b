"""Optimizers that ask for the loss and its gradient themselves."""

import math

import pytest
import torch
from torch import nn

import treadle
import treadle.torch

from tests.support.compare import assert_same_run, assert_same_weights
from tests.support.models import classify, network, noisy, points
from tests.support.optimizers import AskingFirst, SharpnessAware

X, Y = points(8)


def smooth():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))


def loss_fn(model, batch):
    return classify(model, batch).value


def run_of(model, optimizer, loss_fn=loss_fn, micro=None, directory=None, **options):
    data = treadle.Batches((X, Y), 8, micro_batch_size=micro, shuffle=False)
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
    return treadle.Run(learner, data, directory=directory, sinks=[])


def plain_loop(kind, steps, limit=None):
    model = smooth()
    optimizer = kind(model.parameters(), lr=0.1)

    def closure():
        optimizer.zero_grad()
        (loss := loss_fn(model, (X, Y))).backward()
        if limit:
            nn.utils.clip_grad_norm_(model.parameters(), limit)
        return loss

    for _ in range(steps):
        closure()
        optimizer.step(closure)
    return model


@pytest.mark.parametrize("kind", [SharpnessAware, AskingFirst, torch.optim.Adam, torch.optim.LBFGS])
def test_a_closure_gives_a_plain_loops_bits(kind):
    model = smooth()
    run_of(model, kind(model.parameters(), lr=0.1), closure=True).train(3)
    assert_same_weights(model, plain_loop(kind, 3))


def test_each_gradient_is_accumulated_and_clipped():
    model = smooth()
    optimizer = SharpnessAware(model.parameters(), lr=0.1)
    run_of(model, optimizer, micro=3, closure=True, clip_norm=0.05).train(3)
    expected = plain_loop(SharpnessAware, 3, limit=0.05)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("kind", [SharpnessAware, AskingFirst])
def test_two_passes_share_their_seeds_and_count_once(kind):
    def drawing(model, batch):
        draws.append(torch.rand(()).item())
        treadle.log("passes", treadle.Sum(1))
        return loss_fn(model, batch)

    model, draws = network(), []
    reply = run_of(model, kind(model.parameters(), lr=0.1), drawing, closure=True).train(2)
    assert len(draws) == 4 and draws[0] == draws[1] != draws[2] == draws[3]
    assert model[1].num_batches_tracked == reply.metrics["train/passes"] == 2


def test_an_optimizer_that_must_have_a_closure_gets_one_that_returns_the_loss():
    model = smooth()
    optimizer = AskingFirst(model.parameters(), lr=0.1)
    run_of(model, optimizer, micro=3).train(1)
    assert optimizer.loss.item() == pytest.approx(loss_fn(smooth(), (X, Y)).item())


def test_an_optimizer_that_misses_its_closure_is_refused_with_the_way_out():
    model = smooth()
    with pytest.raises(treadle.UsageError, match=r"SharpnessAware.*closure=True"):
        run_of(model, SharpnessAware(model.parameters(), lr=0.1)).train(1)


def test_a_second_gradient_that_is_not_finite_skips_the_step():
    factors = iter([1, math.nan])
    model = network()
    optimizer = SharpnessAware(model.parameters(), lr=0.1)
    run = run_of(model, optimizer, lambda m, b: loss_fn(m, b) * next(factors), closure=True)
    assert run.train(1).metrics["train/skipped"] == 1
    assert_same_weights(model, network())


def test_a_run_with_a_closure_resumes(tmp_path):
    for name, steps in (("parts", 2), ("parts", 5), ("whole", 5)):
        model = network()
        optimizer = SharpnessAware(model.parameters(), lr=0.1, momentum=0.9)
        run_of(model, optimizer, micro=4, directory=tmp_path / name, closure=True).fit(steps=steps)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize("name", ["clip_norm", "clip_value"])
def test_lbfgs_with_clipping_is_refused(name):
    model = smooth()
    with pytest.raises(treadle.UsageError, match=f"LBFGS.*Leave out {name}"):
        run_of(model, torch.optim.LBFGS(model.parameters()), **{name: 1})


@pytest.mark.parametrize(
    "change",
    [
        {"closure": True},
        {"clip_value": 1},
        {"clip_norm": 1},
        {"precision": "bf16"},
        {"keep_modes": True},
    ],
)
def test_another_argument_that_moves_weights_is_refused_at_a_resume(tmp_path, change):
    noisy(tmp_path, learner={})[0].fit(steps=1)
    with pytest.raises(treadle.UsageError, match=f"{next(iter(change))} was"):
        noisy(tmp_path, learner=change)
