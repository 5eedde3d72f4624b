"""Cross-validation with workers, under a launcher, and killed."""

import json
import runpy
import signal
import subprocess
import sys
import threading

import pytest

import treadle

from tests.support.processes import wait_until


@pytest.fixture
def start(tmp_path, launch):
    """Starts a script in a fresh interpreter, where no framework has been imported."""
    children = []

    def start(script, *arguments):
        command = [sys.executable, launch.scripts / script, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        children.append(subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


@pytest.mark.parametrize(
    ("jobs", "number"), [(1, signal.SIGKILL), (2, signal.SIGKILL), (2, signal.SIGTERM)]
)
def test_killed_it_ends_with_the_same_predictions(
    start, launch, tmp_path, monkeypatch, jobs, number
):
    child = start("random_walk.py", jobs, "killed", "hold")
    wait_until(lambda: len([*tmp_path.glob("held-*")]) == jobs or child.poll() is not None)
    child.send_signal(number)
    # The pipes close only when the workers are gone too, and left alone they would go on for long.
    assert child.communicate(timeout=60)[0] == ""
    assert child.returncode == (-number if number == signal.SIGKILL else 128 + number)
    if number != signal.SIGKILL:
        saved = json.loads((tmp_path / "killed/fold-01/run.json").read_text())
        assert saved["status"] == "paused" and saved["step"] >= 8

    def finish(name):
        monkeypatch.setattr(sys, "argv", ["walk", "1", str(tmp_path / name)])
        return runpy.run_path(launch.scripts / "random_walk.py")["result"]

    whole, resumed = finish("whole"), finish("killed")
    assert resumed.predictions["guess"].tolist() == whole.predictions["guess"].tolist()
    assert [fold["restarts"] for fold in resumed.folds] == [0, 1, jobs - 1]


def test_a_workers_error_or_death_is_raised_and_ends_the_other_folds(start):
    out, err = start("failing_workers.py").communicate(timeout=240)
    assert out, err
    error, death = json.loads(out)
    assert error.startswith("no good It was raised in fold 1") and "in fail" in error
    assert "fold 1 died with status 3" in death


def test_jobs_change_no_bit_of_pytorch_whose_threads_have_started(launch):
    launch("torch_threads.py", env={"OMP_WAIT_POLICY": "PASSIVE"}).succeeds()


def test_what_cannot_reach_a_worker_is_named(tmp_path):
    lock = threading.Lock()
    with pytest.raises(treadle.UsageError, match="_thread.lock.*inside train_fold"):
        treadle.cross_validate(lambda fold: {"a": lock}, [([0], [1])], directory=tmp_path, jobs=2)


def test_a_launchers_processes_train_each_fold_together(launch):
    assert launch.job(2, "under_a_launcher.py") == ["[0. 1. 2. 3. 4. 5.]\n" * 2] * 2
