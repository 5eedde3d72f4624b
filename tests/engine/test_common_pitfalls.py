"""Mishaps that users of other trainers report, where no other file has their subject."""

import os
import signal

import pytest

import treadle

from tests.support import compare
from tests.support.models import Augmented, noisy
from tests.support.processes import wait_until


def test_resuming_at_every_step_with_another_worker_count_changes_nothing(tmp_path):
    for step in range(13):
        train = treadle.Batches(Augmented(), batch_size=6, workers=step % 3)
        run, _ = noisy(tmp_path / "parts", train=train)
        run.on("step")(lambda run: run.pause())
        assert run.step == step
        run.fit(epochs=3)
    noisy(tmp_path / "whole")[0].fit(epochs=3)
    compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_tied_weights_stay_tied_from_wrapper_to_wrapper(tmp_path, launch):
    launch.job(2, "change_wrappers.py")
    compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert "1.weight" not in compare.newest_weights(tmp_path / "parts")


def test_a_best_that_no_validation_reports_is_an_error_at_the_first_one():
    run, _ = noisy()
    with pytest.raises(treadle.UsageError, match="The names are.*valid/accuracy"):
        run.fit(epochs=100, best=treadle.maximize("valid/f1"))
    assert run.step == 4


def test_a_second_ctrl_c_does_not_wait_for_a_save_that_hangs(tmp_path, launch):
    child = launch("hang_in_a_save.py")
    child.wait_for_output("stuck")
    os.kill(child.pid, signal.SIGINT)
    printed = len(child.stdout)
    wait_until(lambda: len(child.stdout) > printed + 30)
    os.kill(child.pid, signal.SIGINT)
    assert child.wait() != 0 and "KeyboardInterrupt" in child.stderr
    assert compare.saved_steps(tmp_path / "run") == [2]
    for name in ("run", "whole"):
        noisy(tmp_path / name)[0].fit(epochs=3)
    compare.assert_same_run(tmp_path / "run", tmp_path / "whole")
