import math
import os
import signal
from pathlib import Path

import pytest

import treadle

from tests.support.compare import assert_same_run, saved_steps, step_rows
from tests.support.processes import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "language_model.py"
FLAGS = ("--small", "--steps", 80, "--checkpoint-every", 7)


def test_killed_and_resumed_it_ends_with_the_same_bits_and_has_learned(launch, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    finished = launch(EXAMPLE, *FLAGS, "--directory", whole).succeeds()

    child = launch(EXAMPLE, *FLAGS, "--directory", killed)
    wait_until(lambda: (killed / "checkpoints/step-000000014").exists())
    os.kill(child.pid, signal.SIGKILL)
    assert child.wait() == -signal.SIGKILL
    assert saved_steps(killed)[-1] < 80
    assert "Resumed" in launch(EXAMPLE, *FLAGS, "--directory", killed).succeeds().stderr
    assert_same_run(whole, killed)

    for name in ("modules", "prose", "asyncio"):
        first, *_, last = [row for row in treadle.history(whole) if f"{name}/loss" in row]
        assert last[f"{name}/loss"] < first[f"{name}/loss"] < math.log(256)
        assert last[f"{name}/perplexity"] == pytest.approx(math.exp(last[f"{name}/loss"]))
    drawn = [
        sum(row[f"train/mix/{each}"] for row in step_rows(whole)) for each in ("code", "prose")
    ]
    assert drawn == [80 * 16 * 85 // 100, 80 * 16 * 15 // 100]
    rates = [row["train/lr"] for row in step_rows(whole)]
    assert [rates[step - 1] for step in (1, 10, 40)] == pytest.approx([0.001, 0.01, 0.005])
    assert "time/tokens_per_second" in finished.stdout
