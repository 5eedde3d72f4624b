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
