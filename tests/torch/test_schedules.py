"""Schedulers that are told the count, the rates that can be foreseen, and edited schedules."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import treadle
import treadle.torch

from tests.support.compare import step_rows
from tests.support.models import Counter


def learner_of(make, lr=1.0, kind=torch.optim.SGD):
    model = nn.Linear(1, 1)
    optimizer = kind(model.parameters(), lr)
    return treadle.torch.Learner(
        model, optimizer, lambda m, x: m(x).mean(), scheduler=make(optimizer)
    )


def run_of(make, directory=None, **options):
    """Two steps an epoch."""
    data = treadle.Batches(torch.ones(2, 1), 1)
    return treadle.Run(learner_of(make), data, data, directory=directory, sinks=[], **options)


def rates(run, steps):
    return [each["train/lr"] for each in run.train(steps).per_step]


class ByCount:
    def __init__(self, optimizer):
        self.optimizer, self.metrics = optimizer, []

    def step(self, epoch, metric=None):
        self.optimizer.param_groups[0]["lr"] = 1 / (1 + epoch)
        self.metrics.append(metric)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class LikeTimm(ByCount):
    def __init__(self, optimizer, t_in_epochs):
        super().__init__(optimizer)
        self.t_in_epochs = t_in_epochs

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            super().step(epoch)

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            super().step(num_updates)


@pytest.mark.parametrize(
    ("make", "divisors"),
    [
        (ByCount, [1, 2, 3, 4, 5, 6]),
        (lambda o: treadle.per_epoch(ByCount(o)), [1, 1, 2, 2, 3, 3]),
        (lambda o: treadle.on_metric(ByCount(o), "valid/loss"), [1, 1, 2, 2, 3, 3]),
        (lambda o: LikeTimm(o, False), [1, 2, 3, 4, 5, 6]),
        (lambda o: treadle.per_epoch(LikeTimm(o, False)), [1, 2, 3, 4, 5, 6]),
        (lambda o: treadle.per_epoch(LikeTimm(o, True)), [1, 1, 2, 2, 3, 3]),
    ],
)
def test_a_scheduler_that_takes_the_count_gets_it_also_after_a_resume(tmp_path, make, divisors):
    for steps in (3, 6):
        run_of(make, tmp_path).fit(steps=steps)
    assert [row["train/lr"] for row in step_rows(tmp_path)] == [1 / each for each in divisors]


def test_a_scheduler_that_counts_epochs_is_not_moved_at_every_step():
    with pytest.raises(treadle.UsageError, match=r"per_epoch.*t_in_epochs=False"):
        learner_of(lambda optimizer: LikeTimm(optimizer, True))


def warmed_up(optimizer, milestone=5):
    parts = [
        lr_scheduler.ConstantLR(optimizer, 0.5, 99),
        lr_scheduler.ExponentialLR(optimizer, 0.5),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [milestone])


@pytest.mark.parametrize(
    ("make", "reaches_far"),
    [
        (lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)), True),
        (lambda o: lr_scheduler.MultiStepLR(o, [2, 6]), True),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 20), True),
        (warmed_up, True),
        (lambda o: LikeTimm(o, False), True),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, 12), False),
    ],
)
def test_the_foreseen_rates_are_those_that_training_uses(make, reaches_far):
    learner = learner_of(make)
    steps = [*range(1, 10), 10**9]
    foreseen = learner.schedule(steps)
    used = rates(treadle.Run(learner, treadle.Batches(torch.ones(2, 1), 1), sinks=[]), 9)
    assert [foreseen[step][0] for step in range(1, 10)] == pytest.approx(used)
    assert (10**9 in foreseen) == reaches_far
    assert learner.schedule(steps) == foreseen


def test_a_schedule_by_the_epoch_is_foreseen_by_epoch_and_one_by_a_metric_is_not():
    def make(optimizer):
        plateau = treadle.on_metric(lr_scheduler.ReduceLROnPlateau(optimizer), "valid/loss")
        return [treadle.per_epoch(lr_scheduler.ExponentialLR(optimizer, 0.5)), plateau]

    learner = learner_of(make)
    assert learner.schedule([1, 3]) == {-1: [1], -3: [0.25]}
    assert learner.settings()["scheduler 1's patience"] == 10


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda o, at: lr_scheduler.MultiStepLR(o, [at], 0.5), [1, 1, 1, 0.5]),
        (warmed_up, [0.5, 0.5, 0.5, 1]),
        (lambda o, at: lr_scheduler.LambdaLR(o, lambda step: 0.5 ** (step >= at)), [1, 1, 1, 0.5]),
    ],
)
@pytest.mark.parametrize("milestone", [3, 4])
def test_a_longer_run_with_the_same_past_follows_the_new_schedule(
    tmp_path, make, expected, milestone
):
    run_of(lambda optimizer: make(optimizer, milestone), tmp_path).fit(steps=3)
    assert rates(run_of(lambda optimizer: make(optimizer, 6), tmp_path), 4) == expected


def test_a_later_milestone_keeps_what_a_handler_did_to_the_rate(tmp_path):
    def launch(milestone):
        def make(optimizer):
            groups.extend(optimizer.param_groups)
            return lr_scheduler.MultiStepLR(optimizer, [milestone], 0.5)

        groups = []
        run = run_of(make, tmp_path)
        run.on("step", once=1)(lambda run: groups[0].update(lr=0.25))
        return run

    launch(3).fit(steps=2)
    assert rates(launch(4), 3) == [0.25, 0.25, 0.125]


def test_a_function_of_tracked_state_is_not_called_before_that_is_back(tmp_path):
    def launch():
        level = Counter(1)
        run = run_of(lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / level.value), tmp_path)
        run.track("level", level)
        run.on("step", once=1)(lambda run: setattr(level, "value", 4))
        return run

    launch().fit(steps=3)
    assert rates(launch(), 1) == [0.25]


def test_a_new_groups_function_that_is_lost_is_refused(tmp_path):
    def launch():
        def make(optimizer):
            optimizer.param_groups[0]["params"].pop()
            return lr_scheduler.LambdaLR(optimizer, lambda step: 1)

        learner = learner_of(make)
        run = treadle.Run(
            learner, treadle.Batches(torch.ones(2, 1), 1), directory=tmp_path, sinks=[]
        )

        @run.on("step", once=1)
        def add(run):
            learner.optimizer.add_param_group({"params": learner.model.bias})
            learner.objects()["scheduler"].lr_lambdas.append(lambda step: 0.5)

        return run

    launch().fit(steps=2)
    with pytest.raises(treadle.UsageError, match=r"lr_lambdas\.append"):
        launch().fit(steps=3)


def test_another_optimizer_starts_afresh_from_the_stored_weights_and_step():
    def halving(optimizer):
        return lr_scheduler.ExponentialLR(optimizer, 0.5)

    old, new = learner_of(halving, kind=torch.optim.Adam), learner_of(halving, lr=4.0)
    treadle.Run(old, treadle.Batches(torch.ones(2, 1), 1), sinks=[]).train(3)
    new.restore(old.snapshot(), old.settings())
    assert new.learning_rate() == 0.5 and not new.optimizer.state
    assert new.model.weight.equal(old.model.weight)
