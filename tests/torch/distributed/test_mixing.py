import os
import signal

from tests.support import compare
from tests.support.processes import wait_until


def test_a_mixture_of_packed_streams_keeps_its_bits_when_killed_and_resized(tmp_path, launch):
    resized, whole = tmp_path / "resized", tmp_path / "whole"
    for size, workers in ((2, 1), (3, 0)):
        saved = max(compare.saved_steps(resized), default=0)
        children = launch.group(size, "mixing.py", resized, 10**6, workers)
        wait_until(lambda saved=saved: max(compare.saved_steps(resized), default=0) > saved + 3)
        for child in children:
            os.killpg(child.pid, signal.SIGKILL)
        assert all(child.wait() != 0 for child in children)
    steps = compare.saved_steps(resized)[-1] + 4
    launch.job(1, "mixing.py", resized, steps, 2)
    launch.job(1, "mixing.py", whole, steps, 0)
    compare.assert_same_run(resized, whole)
    rows = compare.step_rows(resized)
    assert [row["train/mix/cut"] + row["train/mix/whole"] for row in rows] == [7] * steps
