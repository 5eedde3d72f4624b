import itertools

import pytest

import treadle

from tests.support.models import Recorder, classify, noisy


def crash_and_resume(directory, make_loss, steps=12):
    run, _ = noisy(directory, loss_fn=make_loss())
    run.on("step", once=9)(lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.fit(steps=12, checkpoint=treadle.every(steps=5))
    sink = Recorder()
    noisy(directory, loss_fn=make_loss(), sinks=[sink])[0].fit(steps=steps, validate=None)
    return [note for note in sink.notes if "redone" in note]


@pytest.mark.parametrize(("steps", "redone"), [(12, 4), (7, 2)])
def test_a_resumed_run_says_that_its_redone_steps_matched(tmp_path, steps, redone):
    notes = crash_and_resume(tmp_path, lambda: classify, steps)
    assert notes == [f"The {redone} redone steps matched the last launch's exactly."]


def test_or_where_they_first_did_not(tmp_path):
    def untracked():
        calls = itertools.count()
        return lambda model, batch: classify(model, batch).value + next(calls)

    (note,) = crash_and_resume(tmp_path, untracked)
    assert "first at step 6: train/loss was" in note


def test_the_history_shows_restarts_and_where_the_time_went(tmp_path):
    crash_and_resume(tmp_path, lambda: classify)

    def steps_with(name):
        return [row["step"] for row in treadle.history(tmp_path) if row.get(f"time/{name}")]

    assert (steps_with("restarts"), steps_with("validation_seconds")) == ([6], [4])
    assert steps_with("data_seconds") == list(range(1, 13))
    run, _ = noisy(tmp_path)
    run.execute([treadle.Train(1), treadle.Checkpoint(), treadle.Train(1)])
    assert steps_with("saving_seconds") == [14]
