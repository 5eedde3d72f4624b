"""What is saved when an error or the clock calls for it, and what never is."""

import random
import time

import numpy as np
import pytest

import treadle

from tests.support import compare
from tests.support.models import Counter, noisy


class Flaky:
    def __init__(self, bad=None):
        self._is_bad = lambda index: index == bad

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self._is_bad(index):
            raise OSError("The file is cut short.")
        return np.float64(index)


def adding(directory, data=None, valid=None, fail_at=None):
    """A step adds to two totals, and may fail between them."""
    first, second = Counter(0.0), Counter(0.0)

    def step(batch):
        first.value += float(batch.sum()) * random.random()
        if run.step + 1 == fail_at:
            raise ZeroDivisionError
        second.value += first.value
        return {"total": second.value}

    learner = treadle.Function(step, eval_fn=lambda batch: {"loss": second.value})
    sets = [treadle.Batches(each or Flaky(), 2, shuffle=False) for each in (data, valid)]
    run = treadle.Run(learner, *sets, directory=directory, sinks=[], allow_changes=True)
    run.track("first", first), run.track("second", second)
    return run


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    treadle.seed(0)
    adding(directory := tmp_path_factory.mktemp("whole")).fit(epochs=2)
    return compare.rows(directory)


@pytest.mark.parametrize(("which", "step"), [("data", 3), ("valid", 4)])
def test_an_error_in_loading_saves_the_last_whole_step(tmp_path, whole, which, step):
    with pytest.raises(OSError, match=f"last whole step, {step}, is saved"):
        adding(tmp_path, **{which: Flaky(bad=7)}).fit(epochs=2)
    run = adding(tmp_path)
    assert run.step == step
    run.fit(epochs=2)
    assert compare.rows(tmp_path) == whole


def test_an_error_in_loading_the_first_step_saves_nothing(tmp_path):
    with pytest.raises(OSError):
        adding(tmp_path, Flaky(bad=0)).train(1)
    assert compare.saved_steps(tmp_path) == []


def test_nothing_is_saved_if_loading_may_have_half_changed_what_is_tracked(tmp_path):
    run = adding(tmp_path, data := Flaky(bad=7))
    data.reads = run.track("reads", Counter(0))
    with pytest.raises(OSError):
        run.fit(epochs=1)
    assert compare.saved_steps(tmp_path) == []


@pytest.mark.parametrize("event", [None, "step", "epoch", "epoch_start", "validation"])
def test_work_that_an_error_left_half_done_is_never_saved(tmp_path, event):
    run = adding(tmp_path, fail_at=None if event else 6)
    run.fit(steps=2, validate=None)
    if event:
        run.on(event)(lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.fit(epochs=2)
    for path in (None, tmp_path / "own"):
        with pytest.raises(treadle.UsageError, match="half done. Make a new Run"):
            run.checkpoint(path)
    assert compare.saved_steps(tmp_path) == [2]


def test_a_handler_that_validates_unreadable_data_is_not_saved_in_its_middle(tmp_path):
    run = adding(tmp_path, valid=Flaky(bad=7))
    run.on("step", once=2)(lambda run: run.validate())
    with pytest.raises(OSError):
        run.fit(epochs=1)
    assert compare.saved_steps(tmp_path) == []


def test_a_script_that_catches_a_handlers_error_is_saved_once_it_has_trained_on(tmp_path, whole):
    run = adding(tmp_path)
    run.on("step", once=6)(lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.fit(epochs=2)
    with pytest.raises(treadle.UsageError, match="half done"):
        run.fit(steps=6, validate=None)
    run.fit(epochs=2)
    assert compare.saved_steps(tmp_path) == [8] and compare.rows(tmp_path) == whole


def test_a_fit_without_checkpoints_saves_none_on_the_way_out(tmp_path):
    with pytest.raises(OSError):
        adding(tmp_path, Flaky(bad=7)).fit(epochs=1, checkpoint=None)
    assert compare.saved_steps(tmp_path) == []


def slow(run, monkeypatch):
    """Each step takes two minutes."""
    monkeypatch.setattr(time, "monotonic", lambda: 120.0 * run._state.step)
    return run


@pytest.mark.parametrize(
    "work",
    [
        lambda run: run.train(8),
        lambda run: [run.train(1) for _ in range(8)],
        lambda run: run.execute([treadle.Train(4), treadle.Validate()] * 2),
    ],
)
def test_train_and_execute_save_every_five_minutes(tmp_path, monkeypatch, work):
    work(slow(adding(tmp_path), monkeypatch))
    assert compare.saved_steps(tmp_path) == [3, 6]


def test_fit_keeps_the_cadence_that_it_was_given(tmp_path, monkeypatch):
    slow(adding(tmp_path), monkeypatch).fit(steps=8, checkpoint=treadle.every(steps=7))
    assert compare.saved_steps(tmp_path) == [7, 8]


def test_saves_by_the_clock_do_not_push_out_those_of_the_script(tmp_path, monkeypatch):
    plan = [treadle.Train(1), treadle.Checkpoint(), treadle.Train(16)]
    slow(adding(tmp_path), monkeypatch).execute(plan)
    assert compare.saved_steps(tmp_path) == [1, 10, 13, 16]
    slow(adding(tmp_path), monkeypatch).execute([treadle.Train(1), treadle.Checkpoint()] * 2)
    assert compare.saved_steps(tmp_path) == [1, 16, 17, 18]


@pytest.mark.parametrize(("again", "end"), [(5, 10), (3, 11)])
def test_the_same_train_in_a_later_launch_ends_as_before(tmp_path, monkeypatch, again, end):
    with pytest.raises(ZeroDivisionError):
        plan = [treadle.Train(5), treadle.Checkpoint(), treadle.Train(5)]
        slow(adding(tmp_path, fail_at=10), monkeypatch).execute(plan)
    run = adding(tmp_path)
    assert run.step == 8 and run.train(again).step == end
    assert run.train(5).step == end + 5


def test_processes_save_by_the_clock_together_and_train_on(tmp_path, launch):
    launch.job(2, "uneven_clocks.py")
    assert len(compare.saved_steps(tmp_path / "run")) == 3


def test_a_plan_cannot_save_borrowed_weights_as_the_runs_own(tmp_path):
    def plan():
        with run.averaged_weights():
            yield treadle.Checkpoint()

    run, _ = noisy(tmp_path)
    with pytest.raises(treadle.UsageError, match="Leave the block first"):
        run.execute(plan())
    assert not list(tmp_path.glob("checkpoints/*"))
