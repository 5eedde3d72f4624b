import json
import os
import sys

import pytest
from typer.testing import CliRunner

from treadle.cli.main import app

from tests.support import compare


@pytest.fixture
def check(tmp_path, monkeypatch, launch):
    monkeypatch.chdir(tmp_path)

    def check(script, *arguments, options=()):
        command = [sys.executable, launch.scripts / script, *arguments]
        return CliRunner().invoke(app, ["check", *options, "--", *map(str, command)])

    return check


@pytest.mark.parametrize(("steps", "checked"), [(10**6, 20), (5, 5)])
def test_a_sound_script_passes_and_its_files_are_left_alone(tmp_path, check, steps, checked):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/metrics.jsonl").write_text("precious")
    result = check("running_mean.py", steps)
    assert result.exit_code == 0, result.output
    assert f"after {checked} steps" in result.stdout
    assert os.listdir(tmp_path) == ["mine"]
    assert list(compare.contents(tmp_path / "mine").values()) == [b"precious"]


@pytest.mark.parametrize(
    ("flaw", "step", "suspect", "advice"),
    [
        ("counter", 11, "the counter fn.calls", "run.track"),
        ("unseeded", 1, "the value train.dataset.offset", "not seeded"),
    ],
)
def test_a_script_that_breaks_the_promise_gets_the_step_and_the_cause(
    check, flaw, step, suspect, advice
):
    result = check("running_mean.py", 10**6, flaw, options=["--json"])
    verdict = json.loads(result.stdout)
    assert (result.exit_code, verdict["step"], verdict["metric"]) == (1, step, "train/loss")
    assert verdict["suspects"][0] == suspect and advice in verdict["cause"]


def test_a_rate_that_follows_a_loose_variable_is_named(check):
    result = check("loose_rate.py", options=["--steps", "8"])
    assert result.exit_code == 1, result.output
    assert "at step 6" in result.stdout and "Pass the scheduler" in result.stdout


@pytest.mark.parametrize(("divisor", "message"), [(1, "trained no Run"), (0, "ZeroDivisionError")])
def test_a_script_that_cannot_be_checked_gets_its_output_shown(check, divisor, message):
    result = check("no_run.py", divisor)
    assert result.exit_code == 2 and message in result.stderr


def test_a_command_that_does_not_exist_is_named():
    result = CliRunner().invoke(app, ["check", "--", "no-such-program"])
    assert result.exit_code == 2 and "no-such-program" in result.stderr
