"""The language-model example on any number of processes."""

import os
import signal
from pathlib import Path

import pytest
import torch

from tests.support import compare
from tests.support.processes import wait_until

EXAMPLE = Path(__file__).parents[3] / "examples/language_model.py"


def arguments(directory, steps, *more):
    return (EXAMPLE, "--small", "--directory", directory, "--steps", steps, *more)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_exact_gives_the_bits_of_one_process(tmp_path, launch, size):
    for each in (1, size):
        launch.job(each, *arguments(tmp_path / str(each), 8, "--exact"))
    compare.assert_same_run(tmp_path / "1", tmp_path / str(size))


def test_exact_gives_the_same_bits_when_killed_and_resized_twice(tmp_path, launch):
    resized, options = tmp_path / "resized", ("--exact", "--checkpoint-every", 3)
    for size in (2, 3):
        saved = max(compare.saved_steps(resized), default=0)
        children = launch.group(size, *arguments(resized, 10**6, *options))
        wait_until(lambda saved=saved: max(compare.saved_steps(resized), default=0) > saved)
        for child in children:
            os.kill(child.pid, signal.SIGKILL)
        assert all(child.wait() != 0 for child in children)
    steps = compare.saved_steps(resized)[-1] + 4
    launch.job(4, *arguments(resized, steps, *options))
    launch.job(1, *arguments(tmp_path / "whole", steps, "--exact"))
    compare.assert_same_run(resized, tmp_path / "whole")


def test_without_exact_the_difference_is_rounding(tmp_path, launch):
    for size in (1, 3):
        launch.job(size, *arguments(tmp_path / str(size), 8))
    compare.assert_close_runs(tmp_path / "1", tmp_path / "3")
    weights = [compare.newest_weights(tmp_path / size) for size in "13"]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-3)
