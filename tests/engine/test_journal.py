"""`run.skip`, `run.scale_lr` and changed settings, through resumes and replays."""

import shutil

import numpy as np
import pytest
import torch

import treadle
from treadle.storage.rundir.journal import read_journal

from tests.support.compare import assert_same_run, assert_same_weights, checkpoints, step_rows
from tests.support.models import Augmented, noisy, one_variable

EACH_FIVE = treadle.every(steps=5)


class Killed(BaseException):
    """Nothing is saved on its way out."""


def kill_at(run, step):
    @run.on("step", once=step)
    def kill(run):
        raise Killed


def test_skipped_steps_change_no_weight_while_the_data_and_the_schedule_move_on(tmp_path):
    def halving(optimizer):
        return {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 20, 0.5)}

    run, model = one_variable(directory=tmp_path, learner=halving)
    run.skip(range(1, 40))
    run.skip([np.int64(41)])
    run.fit(steps=42)
    rows = step_rows(tmp_path)
    assert [row["step"] for row in rows if not row["train/skipped"]] == [40, 42]
    assert run.epoch == 2
    assert model.weight.item() == pytest.approx(1 - (1 - 0.001) * (1 - 0.0005), rel=1e-5)


def test_a_skipped_step_gets_past_a_sample_that_cannot_be_loaded():
    class Corrupt(Augmented):
        def __getitem__(self, index):
            assert index != 7
            return super().__getitem__(index)

    run, _ = noisy(train=treadle.Batches(Corrupt(), batch_size=6, shuffle=False))
    run.skip(2)
    assert [row["train/samples"] for row in run.train(4).per_step] == [6, 0, 6, 4]


@pytest.mark.parametrize("numbers", [[0], [1.5], "7", [True], None, [3]])
def test_what_is_no_step_still_to_come_cannot_be_skipped(numbers):
    run, _ = one_variable()
    run.train(3)
    with pytest.raises(treadle.UsageError, match="run.skip takes|from 1|treadle rewind"):
        run.skip(numbers)


def script(directory, *, kill=None, decides=True, **options):
    """It decides at its top, in a handler, and between two fits."""
    run, model = noisy(directory, keep=None, **options)
    if decides:
        run.skip([3, 13])
        run.scale_lr(0.5)
        run.on("step", once=7)(lambda run: (run.scale_lr(0.5), run.checkpoint(), run.scale_lr(0.5)))
        run.on("step", once=16)(lambda run: run.skip([run.step + 1]))
    if kill:
        kill_at(run, kill)
    run.fit(steps=10, checkpoint=EACH_FIVE)
    if decides:
        run.scale_lr(3)
    run.fit(steps=20, checkpoint=EACH_FIVE)
    return model


def test_what_a_script_decides_counts_once_and_holds_for_a_replay(tmp_path):
    whole = script(tmp_path / "whole")
    rates = [row.get("train/lr") for row in step_rows(tmp_path / "whole")]
    assert [rates[0], rates[6], rates[7], rates[10]] == pytest.approx(
        [0.005, 0.0025, 0.000625, 0.0009375]
    )
    for step in (2, 6, 9, 12, 18):
        with pytest.raises(Killed):
            script(tmp_path / "killed", kill=step)
    script(tmp_path / "killed")
    assert_same_run(tmp_path / "whole", tmp_path / "killed")
    assert read_journal(tmp_path / "whole") == read_journal(tmp_path / "killed")

    first = checkpoints(tmp_path / "whole")[0]
    assert_same_weights(whole, script(None, decides=False, start_from=first))
    assert_same_weights(whole, script(tmp_path / "replay", start_from=first))
    # A checkpoint that has left its run knows what had been decided by then.
    loose = shutil.copytree(checkpoints(tmp_path / "whole")[-2], tmp_path / "loose")
    run, model = noisy(start_from=loose)
    run.skip([17])
    run.fit(steps=20)
    assert_same_weights(whole, model)


def test_a_replay_makes_the_change_of_rate_that_the_run_took_up(tmp_path):
    noisy(tmp_path / "run", keep=None)[0].fit(steps=10, checkpoint=EACH_FIVE)
    run, model = noisy(tmp_path / "run", lr=0.003, allow_changes=["lr"])
    run.fit(steps=20)
    (change,) = read_journal(tmp_path / "run")
    assert change.step == 11 and "0.003" in change.describe()
    first = checkpoints(tmp_path / "run")[0]
    for lr in (0.01, 0.003):
        for steps in (7, 13, 20):
            replay, again = noisy(tmp_path / str(lr), lr=lr, start_from=first)
            replay.fit(steps=steps)
        assert_same_weights(model, again)
    fork, _ = noisy(lr=0.003, start_from=first, allow_changes=["lr"])
    assert fork.train(1).metrics["train/lr"] == pytest.approx(0.0015)


def test_a_replay_refuses_to_pass_a_change_that_it_cannot_make(tmp_path):
    def other():
        return treadle.Batches(Augmented(), batch_size=11)

    noisy(tmp_path, keep=None)[0].fit(steps=8, checkpoint=treadle.every(steps=4))
    noisy(tmp_path, train=other(), allow_changes=True)[0].fit(steps=12)
    first = checkpoints(tmp_path)[0]
    replay, _ = noisy(start_from=first)
    with pytest.raises(treadle.UsageError, match="after step 8.*allow_changes"):
        replay.fit(steps=12)
    assert replay.step == 8
    with pytest.raises(treadle.UsageError, match="only after step 8"):
        noisy(start_from=first, train=other())


def test_a_damaged_journal_is_named_and_the_checkpoints_copy_can_stand_in(tmp_path):
    run, _ = noisy(tmp_path)
    run.skip([6])
    run.fit(steps=4)
    (tmp_path / "journal.json").write_text('{"decisions": [{"kind": "skip"}]}')
    with pytest.raises(treadle.StorageError, match="journal.json.*move it away"):
        noisy(tmp_path)
    (tmp_path / "journal.json").unlink()
    noisy(tmp_path)[0].fit(steps=6)
    assert step_rows(tmp_path)[5]["train/skipped"]
    assert len(read_journal(tmp_path)) == 1
