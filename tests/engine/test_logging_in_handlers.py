"""What handlers log, whatever other handlers do."""

import numpy as np
import pytest

import treadle

DATA = treadle.Batches(np.arange(4.0), 2, shuffle=False)


def make_run(directory):
    return treadle.Run(lambda x: {"loss": x.mean()}, DATA, DATA, directory=directory, sinks=[])


def logged(directory, name):
    return [(row["step"], row[name]) for row in treadle.history(directory) if name in row]


@pytest.mark.parametrize("event", ["step", "epoch"])
@pytest.mark.parametrize("between", ["checkpoint", "validate"])
def test_what_is_logged_around_a_save_or_a_validation_is_in_the_steps_row(tmp_path, event, between):
    run = make_run(tmp_path)
    run.on("step", every=2)(lambda run: treadle.log("count", treadle.Sum(1)))
    run.on("step", every=2)(lambda run: getattr(run, between)())
    run.on(event, after=0)(lambda run: treadle.log("count", treadle.Sum(10 * (run.step % 2 == 0))))
    per_step = run.train(4).per_step
    steps = [row for row in treadle.history(tmp_path) if "train/samples" in row]
    assert [row["step"] for row in steps] == [1, 2, 3, 4]
    for rows in (steps, per_step):
        assert [row.get("train/count", 0) for row in rows] == [0, 11, 0, 11]


def test_what_is_logged_at_an_epochs_start_is_in_its_first_steps_row(tmp_path):
    def launch(fail):
        run = make_run(tmp_path)
        run.on("epoch_start")(lambda run: treadle.log("stage", 10 * run.epoch))
        run.on("epoch_start")(lambda run: treadle.log("loss", -1))
        run.on("epoch_start")(lambda run: run.checkpoint())
        run.on("epoch_start", once=2)(lambda run: 1 / (not fail))
        run.fit(epochs=3)

    with pytest.raises(ZeroDivisionError):
        launch(fail=True)
    launch(fail=False)
    assert logged(tmp_path, "train/stage") == [(1, 0), (3, 10), (5, 20)]
    assert [loss for _, loss in logged(tmp_path, "train/loss")] == [0.5, 2.5] * 3


@pytest.mark.parametrize(
    ("event", "name", "steps"),
    [
        ("step", "train/late", [1, 2, 3, 4]),
        ("epoch", "train/late", [2, 4]),
        ("epoch_start", "train/late", [1, 3]),
        ("validation", "valid/late", [2, 4]),
    ],
)
@pytest.mark.parametrize("fatal", [1, 2])
def test_a_resume_at_a_handlers_save_completes_the_row(tmp_path, event, name, steps, fatal):
    def launch(directory, fatal=None):
        run = make_run(directory)
        run.on(event)(lambda run: treadle.log("early", 1))
        run.on(event)(lambda run: run.checkpoint())
        run.on(event)(lambda run: treadle.log("late", 2))
        run.on(event, once=fatal)(lambda run: fatal and 1 / 0)
        run.fit(epochs=2, checkpoint=None)
        return [(row["step"], *sorted(n for n in row if "time/" not in n)) for row in rows(run)]

    def rows(run):
        return treadle.history(run.directory)

    with pytest.raises(ZeroDivisionError):
        launch(tmp_path, fatal)
    for _ in range(2):
        assert launch(tmp_path) == launch(tmp_path / "whole")
        assert logged(tmp_path, name) == [(step, 2) for step in steps]
        assert logged(tmp_path, name.replace("late", "early")) == [(step, 1) for step in steps]
        assert [row["step"] for row in treadle.history(tmp_path)] == [1, 2, 2, 3, 4, 4]


def test_what_is_logged_after_a_save_in_a_validation_chooses_the_best_after_a_resume(tmp_path):
    def launch(fail):
        run = make_run(tmp_path)
        run.on("validation")(lambda run: run.checkpoint())
        run.on("validation")(lambda run: treadle.log("late", -run.step / (not fail)))
        return run.fit(epochs=2, best=treadle.maximize("valid/late"))

    with pytest.raises(ZeroDivisionError):
        launch(fail=True)
    assert launch(fail=False).best.value == -2


@pytest.mark.parametrize("event", ["checkpoint", "step"])
def test_what_is_logged_just_after_a_save_outlasts_a_resume_from_it(tmp_path, event):
    def save_and_log(run):
        if event == "step":
            run.checkpoint()
        treadle.log("size", run.step)

    for steps in (2, 2, 4, 4):
        run = make_run(tmp_path)
        run.on(event, every=2 if event == "step" else 1)(save_and_log)
        run.fit(steps=steps, validate=None)
    assert logged(tmp_path, "train/size") == [(2, 2), (4, 4)]


def test_what_is_logged_outside_any_step_gets_a_row_of_its_own(tmp_path):
    run = make_run(tmp_path)
    for event in ("start", "end", "report"):
        run.on(event)(lambda run, event=event: treadle.log(event, 1))
    run.on("step", once=1)(lambda run: run.emit("report"))
    run.train(2)
    run.emit("report")
    assert [(row["step"], [*row][2]) for row in treadle.history(tmp_path)] == [
        (0, "train/start"), (1, "train/loss"), (2, "train/loss"), (2, "train/end"),
        (2, "train/report"),
    ]  # fmt: skip
    assert logged(tmp_path, "train/report") == [(1, 1), (2, 1)]
