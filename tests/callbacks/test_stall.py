import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

import treadle
from treadle.storage.fs import file_io

from tests.support import compare
from tests.support.processes import free_port, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It looks for workers in /proc.")

# Where and how it hangs, and the newest checkpoint after that.
HANGS = [
    ("worker", "gil", 6),
    ("loss", "python", 6),
    ("validation", "python", 7),
    ("handler", "python", 5),
    ("save", "python", 5),
    ("loss", "c", 5),
    ("loss", "gil", 5),
]


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def test_a_stall_shows_its_place_saves_only_a_whole_step_and_ends_the_launch(tmp_path, launch):
    cases = {tmp_path / f"{where}-{how}": (where, how, step) for where, how, step in HANGS}
    children = {path: launch("hanging.py", path, *case[:2]) for path, case in cases.items()}
    whole = launch("hanging.py", tmp_path / "whole", "none", "none")
    for path, (where, how, step) in cases.items():
        child = children[path]
        assert child.wait() == (-signal.SIGKILL if (where, how) == ("loss", "gil") else 1)
        assert "has stalled" in child.stderr
        assert "in hang_here" in child.stderr
        assert "a key" not in child.stderr
        assert ("A loader worker" in child.stderr) == (where == "worker")
        assert compare.saved_steps(path)[-1] == step, child.stderr
        said = "othing more could be saved" if step == 5 else f"step, {step}, is saved"
        assert said in child.stderr
        assert json.loads((path / "run.json").read_text())["status"] == "failed"
        wait_until(lambda path=path: state_of(path.with_suffix(".flag").read_text()) == "Z")
        wait_until(lambda path=path: not file_io.is_locked(path))
    whole.succeeds()
    for path in [*cases][:3]:
        launch("hanging.py", path, *cases[path][:2]).succeeds()
        compare.assert_same_run(path, tmp_path / "whole")


def test_under_torchrun_all_show_their_stacks_and_the_run_goes_on_by_itself(tmp_path, launch):
    options = (
        f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    arguments = (launch.scripts / "hanging.py", tmp_path / "run", "loss", "python")
    done = launch("torchrun.py", *options.split(), *arguments).succeeds()
    assert all(f"Process {rank} has stalled" in done.stderr for rank in (0, 1)), done.stderr
    assert "in hang_here" in done.stderr
    launch("hanging.py", tmp_path / "whole", "none", "none").succeeds()
    compare.assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_slow_work_that_moves_is_no_stall(launch):
    launch("slow.py").succeeds()


def test_the_clock_stands_while_a_run_is_suspended(launch):
    child = launch("suspended.py")
    child.wait_for_output(".")
    os.kill(child.pid, signal.SIGSTOP)
    wait_until(lambda: state_of(child.pid) == "T")
    ticks = len(child.stdout)
    time.sleep(0.3)
    assert len(child.stdout) <= ticks + 1
    os.kill(child.pid, signal.SIGCONT)
    wait_until(lambda: len(child.stdout) > ticks + 1)


def test_a_watched_call_leaves_no_process_behind():
    before = {*Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()}
    data = treadle.Batches([0, 1], 1)
    treadle.Run(lambda batch: {}, data, sinks=[], stall_timeout=1000).train(2)
    assert {*Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()} <= before


@pytest.mark.parametrize("seconds", [0, -1, True, "60", float("nan")])
def test_a_timeout_that_is_no_time_is_refused(seconds):
    with pytest.raises(treadle.UsageError, match="stall_timeout must be a number"):
        treadle.Run(lambda batch: {}, treadle.Batches([0], 1), stall_timeout=seconds)
