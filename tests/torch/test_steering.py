"""Skipping steps, scaling the rate, going back and changing settings, in the middle of work."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim import lr_scheduler as lrs

import treadle
import treadle.torch

from tests.support.compare import assert_same_weights
from tests.support.optimizers import ScheduleFree, SharpnessAware
from tests.support.stepping import go_back, make_steps

BATCH = (torch.linspace(-1, 1, 8).reshape(4, 2), torch.ones(4, 1))
DATA = treadle.Batches(BATCH, 4)


def loss_fn(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))


def adamw(model, lr, **options):
    return AdamW(model.parameters(), lr, **options)


def learner_of(lr=0.01, make=adamw, schedule=lambda optimizer: None, **options):
    optimizer = make(model := network(), lr)
    return treadle.torch.Learner(
        model, optimizer, loss_fn, scheduler=schedule(optimizer), **options
    )


def run_of(learner, directory=None, **options):
    return treadle.Run(learner, DATA, directory=directory, sinks=[], **options)


def warm_cosine(optimizer):
    parts = [lrs.LinearLR(optimizer, 0.3, total_iters=4), lrs.CosineAnnealingLR(optimizer, 9)]
    return lrs.SequentialLR(optimizer, parts, [4])


def chained(optimizer):
    return lrs.ChainedScheduler([lrs.ConstantLR(optimizer, 0.7), lrs.ExponentialLR(optimizer, 0.9)])


class SettingItsRate(ScheduleFree):
    def __init__(self, model, lr):
        super().__init__(model)
        self.rate = lr

    def step(self):
        self.param_groups[0]["lr"] = self.rate
        self.base.step()


@pytest.mark.filterwarnings("error")
def test_schedulers_move_on_in_skipped_steps_and_once_for_all_turns():
    first = learner_of(1.0, schedule=lambda optimizer: lrs.ExponentialLR(optimizer, 0.5))
    second = learner_of(1.0, schedule=lambda o: treadle.per_epoch(lrs.StepLR(o, 1, 0.25)))
    both = treadle.Alternate({"a": first, "b": second}, repeat={"a": 3})
    make_steps(both, BATCH, range(1, 5), skipped=range(1, 5))
    assert (first.learning_rate(), second.learning_rate()) == (0.5**4, 0.25)
    assert not first.optimizer.state
    assert_same_weights(first.model, network())


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": warm_cosine},
        {"schedule": chained},
        {"schedule": lambda o: lrs.OneCycleLR(o, o.defaults["lr"], 10)},
        {"make": lambda m, lr: adamw(m, torch.tensor(lr), fused=True), "schedule": chained},
        {"make": lambda m, lr: [SGD(m[0].parameters(), lr), AdamW(m[2].parameters(), lr / 2)]},
        {"make": lambda m, lr: SharpnessAware(m.parameters(), lr), "closure": True},
        {"make": ScheduleFree},
        {"make": SettingItsRate},
    ],
)
def test_a_scale_acts_as_another_rate_and_stays_out_of_the_state(options):
    scaled, halved, plain = (learner_of(lr, **options) for lr in (0.02, 0.01, 0.02))
    scaled.set_lr_scale(0.5)
    rates = [make_steps(each, BATCH, range(1, 7))[1:] for each in (scaled, halved, plain)]
    assert rates[0] == rates[1]
    assert_same_weights(scaled.model, halved.model)
    scaled.set_lr_scale(1.0)
    assert scaled.learning_rate() == plain.learning_rate()


def test_a_function_has_its_optimizer_scaled():
    weight = nn.Parameter(torch.zeros(()))
    optimizer = SGD([weight], 1.0)
    scheduler = lrs.ExponentialLR(optimizer, 0.5)

    def update(batch):
        weight.grad = torch.ones(())
        optimizer.step()
        scheduler.step()

    learner = treadle.Function(update)
    learner.set_lr_scale(0.25)
    make_steps(learner, BATCH, [1, 2])
    assert (weight.item(), optimizer.param_groups[0]["lr"]) == (-0.25 * 1.5, 0.25)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda batch: {},
        lambda: learner_of(make=lambda m, lr: torch.optim.Rprop(m.parameters())),
    ],
)
def test_alternate_scales_no_learner_if_it_cannot_scale_all(make):
    both = treadle.Alternate({"a": (first := learner_of(1.0)), "b": make()})
    both.set_lr_scale(1.0)
    with pytest.raises(treadle.UsageError, match=r"'b'.*cannot be scaled"):
        both.set_lr_scale(0.5)
    assert first.learning_rate() == 1.0


def test_going_back_undoes_what_handlers_added(tmp_path):
    def made():
        model = network()
        model[0].requires_grad_(False)
        model.register_buffer("seen", None)
        optimizer = AdamW(model[2].parameters(), 0.01)
        scheduler = lrs.LambdaLR(optimizer, lambda step: 0.9**step)
        options = {"scheduler": scheduler, "ema": 0.5, "precision": "fp16"}
        return treadle.torch.Learner(model, optimizer, loss_fn, **options), scheduler

    def go_on(learner, scheduler):
        rates = make_steps(learner, BATCH, range(1, 5))
        learner.model.requires_grad_(True).seen = torch.ones(())
        learner.optimizer.add_param_group({"params": learner.model[0].parameters()})
        learner.optimizer.param_groups[0]["count"] = 1
        scheduler.lr_lambdas.append(lambda step: 2.0)
        return rates + make_steps(learner, BATCH, range(5, 9))

    learner, scheduler = made()
    path = run_of(learner, tmp_path).checkpoint().path
    with learner.working():
        rates, weights = go_on(learner, scheduler), copy.deepcopy(learner.snapshot().weights)
        for _ in range(2):
            go_back(learner, path)
            (group,) = learner.optimizer.param_groups
            assert ("count" in group, learner.model.seen) == (False, None)
            assert go_on(learner, scheduler) == rates
            torch.testing.assert_close(learner.snapshot().weights, weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "schedule",
    [lambda o: None, warm_cosine, chained, lambda o: lrs.LambdaLR(o, lambda n: 1 / (n + 3))],
)
def test_a_change_gives_the_bits_of_a_launch_with_those_settings(tmp_path, schedule):
    def edited():
        def make(model, lr):
            return adamw(model, lr, betas=(0.5, 0.9), weight_decay=0.3)

        return learner_of(0.03, make, schedule, clip_norm=0.1)

    live, before_restore, fresh = (learner_of(schedule=schedule) for _ in range(3))
    run = run_of(live, tmp_path)
    run.train(3)
    path = run.checkpoint().path
    run_of(resumed := edited(), tmp_path, allow_changes=True)
    values = {
        "learning rate (lr)": 0.03,
        "betas": [0.5, 0.9],
        "weight_decay": 0.3,
        "clip_norm": 0.1,
    }
    assert values.keys() <= set(live.changeable())
    for each in (live, before_restore, fresh):
        each.change(values)
    go_back(before_restore, path)
    for *others, expected in ((live, before_restore, resumed), (fresh, edited())):
        rates = make_steps(expected, BATCH, range(4, 10))
        for each in others:
            assert each.settings() == expected.settings()
            assert make_steps(each, BATCH, range(4, 10)) == rates
            assert_same_weights(each.model, expected.model)


def test_rates_that_a_scheduler_was_given_cannot_be_changed():
    names = learner_of(schedule=lambda o: lrs.OneCycleLR(o, 0.1, 10)).changeable()
    assert set(names) == {"clip_norm", "clip_value", "eps", "weight_decay"}
