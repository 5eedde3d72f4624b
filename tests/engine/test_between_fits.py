"""What a script does before and between its fits counts once."""

import copy

import pytest
import torch
from torch import nn

import treadle

from tests.support.compare import assert_same_weights
from tests.support.models import Counter, squared_error
from tests.support.resuming import X, Y, mlp, run_for


def staged(directory, steps, change, *, at="between"):
    model, held = mlp(nn.Dropout(0.1)), {"teacher": mlp()}
    optimizer = torch.optim.Adam(model.parameters(), 0.05)

    def loss(model, batch):
        taught = squared_error(model, (batch[0], held["teacher"](batch[0]).detach()))
        return squared_error(model, batch) + counter.value * taught

    run = run_for(model, directory, loss, optimizer=optimizer)
    counter = run.track("counter", Counter(1))

    def make_change():
        if "rate" in change:
            optimizer.param_groups[0]["lr"] *= 0.5
        if "save" in change and directory:
            run.checkpoint()
        if "print" in change:
            assert run.step >= 0
        if "head" in change:
            model[-1].weight.data.mul_(0.5)
        if "dropout" in change:
            model[1].p *= 2
        if "teacher" in change:
            held["teacher"] = copy.deepcopy(model).eval()
        if "tracked" in change:
            counter.value += 1

    if at == "start":
        make_change()
    run.fit(steps=3)
    if at == "between":
        make_change()
    run.fit(steps=6)
    run.fit(steps=steps)
    return model


@pytest.mark.parametrize("at", ["start", "between"])
@pytest.mark.parametrize(
    "change", ["rate", "head", "dropout", "teacher", "tracked", "rate, save, head", "print, rate"]
)
def test_a_change_counts_once_however_often_the_script_is_launched(tmp_path, change, at):
    for steps in (7, 7, 8):
        staged(tmp_path, steps, change, at=at)
    assert_same_weights(staged(tmp_path, 10, change, at=at), staged(None, 10, change, at=at))


def test_code_that_was_added_since_stands_and_then_counts_once(tmp_path):
    def launch(steps, factor):
        run = run_for(
            model := mlp(), tmp_path, optimizer=(sgd := torch.optim.SGD(model.parameters()))
        )
        model[0].bias.data.zero_()
        sgd.param_groups[0]["lr"] *= factor
        return run.fit(steps=steps).metrics["train/lr"]

    assert [launch(2, 1), launch(4, 0.5), launch(6, 0.5)] == [1e-3, 5e-4, 5e-4]


def test_a_loop_that_starts_at_the_runs_epoch_changes_the_rate_once_an_epoch(tmp_path):
    def launch(stop):
        run = run_for(
            model := mlp(), tmp_path, optimizer=(sgd := torch.optim.SGD(model.parameters()))
        )
        run.on("step", once=stop)(lambda run: run.pause())
        for epoch in range(run.epoch, 3):
            sgd.param_groups[0]["lr"] *= 0.5
            if not run.fit(epochs=epoch + 1).finished:
                break
        return sgd.param_groups[0]["lr"]

    assert [launch(stop) for stop in (2, 6, 99)] == [5e-4, 2.5e-4, 1.25e-4]


def test_a_launch_that_only_evaluates_sees_the_trained_weights(tmp_path):
    def made():
        run = run_for(model := mlp(), tmp_path)
        nn.init.zeros_(model[-1].weight)
        return run

    (run := made()).fit(steps=4)
    data = treadle.Batches((X, Y), 20)
    assert made().evaluate(data)["test/loss"] == run.evaluate(data)["test/loss"]


def crashed_and_resumed(script, directory, at=10):
    """`script(model, optimizer, run)` fails after a save at a step, and is launched again."""

    def launch(directory, fails=False):
        optimizer = torch.optim.SGD((model := mlp(nn.Dropout(0.0))).parameters(), 0.1)
        run = run_for(model, directory, optimizer=optimizer)
        if fails:
            run.on("step", once=at)(lambda run: run.checkpoint())
            run.on("step", once=10)(lambda run: 1 / 0)
        script(model, optimizer.param_groups[0], run)
        return model

    with pytest.raises(ZeroDivisionError):
        launch(directory, fails=True)
    assert_same_weights(launch(directory), launch(None))


def rates_by_stage(model, group, run):
    for steps, group["lr"] in ((4, 0.1), (12, 0.01)):
        run.fit(steps=steps)


def rewinding(model, group, run):
    first = mlp(nn.Dropout(0.0)).state_dict()
    for steps in (4, 12):
        model.load_state_dict(first)
        run.fit(steps=steps)


def there_and_back(model, group, run):
    for steps, model[1].p in ((4, 0.0), (8, 0.5), (12, 0.0)):
        run.fit(steps=steps)


@pytest.mark.parametrize("script", [rates_by_stage, rewinding, there_and_back])
def test_a_stage_that_set_a_value_to_what_it_was_does_not_set_it_again(tmp_path, script):
    crashed_and_resumed(script, tmp_path)


def test_a_cut_after_each_fit_is_not_lost_by_a_loop_that_skips_what_is_done(tmp_path):
    def script(model, group, run):
        for epoch in range(run.epoch, 4):
            run.fit(epochs=epoch + 1)
            group["lr"] *= 0.5

    crashed_and_resumed(script, tmp_path, at=99)


def test_printing_the_step_does_not_make_an_initialisation_count_twice(tmp_path):
    def launch(directory, steps):
        run = run_for(
            model := mlp(), directory, optimizer=(sgd := torch.optim.SGD(model.parameters()))
        )
        print(run.step)
        nn.init.zeros_(model[-1].weight)
        run.fit(steps=2)
        print(run.step)
        sgd.param_groups[0]["lr"] *= 2
        run.fit(steps=steps)
        return model

    launch(tmp_path, 4)
    assert_same_weights(launch(tmp_path, 8), launch(None, 8))


def test_a_call_that_was_pending_in_the_second_fit_is_not_undone_with_the_edit_before_it(tmp_path):
    def launch(*, interrupted):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        run = run_for(model, tmp_path, squared_error, optimizer=optimizer)

        def halve(run):
            optimizer.param_groups[0]["lr"] /= 2

        @run.on("step", once=2)
        def save(run):
            run.checkpoint()
            if interrupted:
                raise KeyboardInterrupt

        run.on("step", once=2)(halve)
        run.fit(steps=1)
        halve(run)
        run.fit(steps=3)
        return optimizer.param_groups[0]["lr"]

    with pytest.raises(KeyboardInterrupt):
        launch(interrupted=True)
    assert launch(interrupted=False) == 0.125
