"""What reaches a validation's row."""

import numpy as np
import pytest

import treadle
from treadle import UsageError

DATA = treadle.Batches(np.arange(5.0), 2)


def make_run(directory=None, fn=lambda batch: {"loss": batch.mean()}, valid=DATA):
    return treadle.Run(fn, DATA, valid, directory=directory, sinks=[])


def validations(directory):
    rows = (row for row in treadle.history(directory) if "train/samples" not in row)
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in rows]


def test_what_a_handler_logs_is_in_the_row_and_can_choose_the_best(tmp_path):
    run = make_run(tmp_path)

    @run.on("validation")
    def score(run):
        other = run.evaluate(DATA)["test/loss"]
        treadle.log("score", run.metrics["valid/loss"] + other - abs(run.epoch - 2))

    result = run.fit(epochs=3, best=treadle.maximize("valid/score"))
    assert [row["valid/score"] for row in validations(tmp_path)] == [3, 4, 3]
    assert (result.best.step, result.metrics["valid/score"]) == (6, 3)


def test_a_logged_name_goes_under_the_first_set_unless_it_names_one():
    run = make_run(valid={"a": DATA, "b": DATA})
    run.on("validation")(lambda run: [treadle.log(name, 7) for name in ("x", "b/y", "loss")])
    with treadle.aggregate() as seen:
        metrics = run.validate().metrics
    assert (metrics["a/x"], metrics["b/y"], metrics["a/loss"], seen["x"]) == (7, 7, 2, 7)


def test_a_run_killed_after_a_handler_saved_has_the_same_rows(tmp_path):
    def launch(directory, fail=False):
        run = make_run(directory)
        run.on("validation")(lambda run: treadle.log("early", run.step))
        run.on("validation")(lambda run: run.checkpoint())
        run.on("validation")(lambda run: treadle.log("late", 1 / (not fail)))
        return run.fit(epochs=2, best=treadle.maximize("valid/early"))

    launch(tmp_path / "whole")
    with pytest.raises(ZeroDivisionError):
        launch(tmp_path / "cut", fail=True)
    assert launch(tmp_path / "cut").best.value == 6
    assert validations(tmp_path / "cut") == validations(tmp_path / "whole")
    assert [row["valid/early"] for row in validations(tmp_path / "cut")] == [3, 6]


def test_a_handler_that_fails_does_not_lose_the_row(tmp_path):
    run = make_run(tmp_path)
    run.on("validation")(lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.validate()
    assert [row["valid/loss"] for row in validations(tmp_path)] == [2]


def test_the_learner_sees_a_validation_whose_handler_validates_another_set():
    seen = []

    class Deciding(treadle.Function):
        def validated(self, metrics, names):
            seen.extend(names)

    run = make_run(fn=Deciding(lambda batch: {"loss": 1}), valid={"a": DATA, "b": DATA})
    run.on("validation", once=1)(lambda run: run.validate("b"))
    run.validate("a")
    assert seen == ["b", "a"]


def test_a_number_of_shape_one_is_a_mean_and_can_choose_the_best(tmp_path):
    run = make_run(tmp_path, lambda batch: {"top": batch.mean(keepdims=True)})
    assert run.fit(epochs=1, best=treadle.maximize("valid/top")).best.value == 2
    assert validations(tmp_path)[0]["valid/top"] == 2


def test_predictions_for_one_sample_at_a_time_are_collected():
    run = make_run(fn=lambda batch: {"seen": batch}, valid=treadle.Batches(np.arange(3.0), 1))
    assert run.validate().metrics["valid/seen"].tolist() == [0, 1, 2]


def test_functions_that_take_turns_have_no_best_weights_to_hold():
    run = make_run(fn=treadle.Alternate({"a": lambda batch: {"loss": batch.mean()}}))
    run.fit(epochs=1, best=treadle.minimize("valid/a/loss"))
    with pytest.raises(UsageError, match="no weights of its own"), run.best_weights():
        pass


def test_what_only_the_main_process_logs_decides_for_all(launch):
    assert [child.succeeds().stdout for child in launch.group(2, "log_on_main.py")] == ["6 4\n"] * 2
