import json
import os
import sys
import textwrap

import pytest
from typer.testing import CliRunner

from treadle.cli.main import app

from tests.support import compare

# NumPy only, because each check starts the script three times.
SCRIPT = """
import pathlib, numpy as np, treadle

class Weight:
    value = 0.0
    def state_dict(self):
        return {{"value": self.value}}
    def load_state_dict(self, state):
        self.value = state["value"]

class Data:
    def __init__(self):
        self.rng = np.random.default_rng({seed})
        self.offset = self.rng.random() / 1000
    def __len__(self):
        return 12
    def __getitem__(self, index):
        return index + {noise}

def main():
    calls = 0
    def update(batch):
        nonlocal calls
        calls += 1
        weight.value += (batch.mean() - weight.value) / {divisor}
        return {{"loss": weight.value}}

    run = treadle.Run(update, treadle.Batches(Data(), 4), directory="mine")
    weight = run.track("weight", Weight())
    run.on("step", once=2)(lambda run: run.checkpoint("kept"))
    try:
        run.fit(steps={steps})
    finally:
        pathlib.Path("after fit").touch()

main()
"""

SOUND = {"seed": 0, "noise": "self.rng.random()", "divisor": "(run.step + 1)", "steps": 10**6}


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(*options, script=None, launcher=(), **changes):
        (tmp_path / "train.py").write_text(script or SCRIPT.format(**SOUND | changes))
        command = [sys.executable, *launcher, "train.py"]
        return CliRunner().invoke(app, ["check", *options, "--", *command])

    return check


@pytest.mark.parametrize(("steps", "checked"), [(10**6, 20), (5, 5)])
def test_a_sound_script_passes_and_its_files_are_left_alone(tmp_path, check, steps, checked):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/metrics.jsonl").write_text("precious")
    result = check(steps=steps)
    assert result.exit_code == 0, result.output
    assert f"after {checked} steps" in result.stdout
    assert sorted(os.listdir(tmp_path)) == ["mine", "train.py"]
    assert list(compare.contents(tmp_path / "mine").values()) == [b"precious"]


@pytest.mark.parametrize(
    ("change", "step", "suspect", "advice"),
    [
        ({"divisor": "calls"}, 11, "the counter fn.calls", "run.track"),
        ({"noise": "self.offset", "seed": None}, 1, "the value train.dataset.offset", "not seeded"),
    ],
)
def test_a_script_that_breaks_the_promise_gets_the_step_and_the_cause(
    check, change, step, suspect, advice
):
    result = check("--json", **change)
    verdict = json.loads(result.stdout)
    assert (result.exit_code, verdict["step"], verdict["metric"]) == (1, step, "train/loss")
    assert verdict["suspects"][0] == suspect and advice in verdict["cause"]


def test_a_rate_that_follows_a_loose_variable_is_named(check):
    script = """
        import torch, treadle, treadle.torch
        treadle.seed(0)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        rates = iter([0.9**step for step in range(100)])
        learner = treadle.torch.Learner(model, optimizer, lambda m, x: m(x).square().mean())
        run = treadle.Run(learner, treadle.Batches(torch.ones(4, 1), 2), directory="mine")
        run.on("step")(lambda run: optimizer.param_groups[0].update(lr=next(rates)))
        while True:
            run.train(3)
    """
    result = check("--steps", "8", script=textwrap.dedent(script))
    assert result.exit_code == 1, result.output
    assert "at step 6" in result.stdout and "Pass the scheduler" in result.stdout


@pytest.mark.parametrize(
    ("script", "message"), [("print('hello')", "trained no Run"), ("1 / 0", "ZeroDivisionError")]
)
def test_a_script_that_cannot_be_checked_gets_its_output_shown(check, script, message):
    result = check(script=script)
    assert result.exit_code == 2 and message in result.stderr


def test_a_command_that_does_not_exist_is_named():
    result = CliRunner().invoke(app, ["check", "--", "no-such-program"])
    assert result.exit_code == 2 and "no-such-program" in result.stderr
