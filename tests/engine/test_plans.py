"""`fit` is a client of the public `Run`, so a user can write another."""

import runpy

import numpy as np
import pytest
import torch

import treadle
from treadle.engine import fit
from treadle.engine.fit_options import FitOptions
from treadle.engine.fit_state import FitState
from treadle.protocol import Plan

from tests.support import compare
from tests.support.models import noisy, one_variable


class OnlyPublic:
    def __init__(self, run):
        self.run = run

    def __getattr__(self, name):
        assert not name.startswith("_")
        return getattr(self.run, name)


def test_a_copy_of_fit_trains_pauses_and_keeps_the_best_as_fit_does(tmp_path):
    given = {
        **dict.fromkeys(["steps", "min_lr", "max_time"]),
        "epochs": 4,
        "validate": treadle.every(steps=3),
        "checkpoint": treadle.every(steps=2),
        "best": treadle.maximize("valid/loss"),
    }
    run, expected = noisy(tmp_path / "fit", keep=1)
    wanted = run.fit(**given)
    copy = runpy.run_path(fit.__file__, run_name="my_fit")["fit"]
    for _ in range(2):
        run, model = noisy(tmp_path / "copy", keep=1)
        run.on("step", once=7)(treadle.Run.pause)
        options = FitOptions.checked(run.validation_sets, run.keep, **given)
        result = copy(OnlyPublic(run), options, run.track("my_fit", FitState()))
    assert (result.reason, result.best.step) == ("epochs", wanted.best.step)
    assert compare.saved_steps(tmp_path / "copy") == [wanted.best.step, 16]
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_plan_that_finishes_marks_the_run_finished(tmp_path):
    class Three(Plan):
        name = "three"

        def workloads(self):
            yield treadle.Train(until=3, metrics=False)
            yield treadle.Validate()
            run.mark_best(("valid/loss", 3, 0.5), keep=[], in_memory=True)
            self.finished = True

    run, model = one_variable(directory=tmp_path)
    run.execute(Three())
    assert '"finished"' in (tmp_path / "run.json").read_text()
    run.train(2)
    with run.best_weights():
        assert model.weight.item() == pytest.approx(1 - 0.998**3)


def test_train_ends_once_its_seconds_have_passed_and_may_keep_no_metrics():
    def plan():
        replies.append((yield treadle.Train(seconds=0, metrics=False)))

    run, replies = one_variable()[0], []
    run.execute(plan())
    assert (replies[0].step, replies[0].per_step) == (1, [])


def test_a_plans_validation_of_swapped_weights_is_not_recorded(tmp_path):
    def plan():
        with run.averaged_weights():
            yield treadle.Validate()

    run, _ = one_variable(directory=tmp_path)
    run.execute(plan())
    assert treadle.history(tmp_path) == []


def test_a_plan_that_returns_unfinished_is_paused_and_so_saved(tmp_path):
    class Seven(Plan):
        def workloads(self):
            return [treadle.Train(until=7)]

    run, _ = one_variable(directory=tmp_path)
    with pytest.raises(treadle.UsageError, match="Give Seven a name"):
        run.execute(Seven())
    Seven.name = "seven"
    run.execute(Seven())
    assert compare.saved_steps(tmp_path) == [7]


def test_a_marked_checkpoint_outlives_later_launches_that_do_not_mark_it(tmp_path):
    run, _ = one_variable(directory=tmp_path, keep=1)
    run.train(2)
    with pytest.raises(treadle.UsageError, match="Write mark_best"):
        run.mark_best(("valid/loss", 2, 0.5), keep=2)
    run.mark_best(("valid/loss", np.int64(2), np.float32(0.5)), keep=np.array([2]))
    run.checkpoint()
    for steps in (4, 6):
        one_variable(directory=tmp_path)[0].fit(steps=steps)
    assert compare.saved_steps(tmp_path) == [2, 6]
