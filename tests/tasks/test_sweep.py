"""`treadle sweep`."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from treadle.tasks.search import Search
from treadle.tasks.stored import files_named, other_files
from treadle.tasks.study import Trial
from treadle.tasks.yaml_file import parse

from tests.support.commands import Commands
from tests.support.compare import rows

FILE = """\
task: parabola:parabola
directory: runs
sinks: []
fit: {steps: 18, validate: {steps: 6}, checkpoint: {steps: 3}, best: {minimize: valid/loss}}
search: {trials: 6, space: {lr: {log: [1e-3, 0.1]}}}
"""


@pytest.fixture
def sweep(launch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.yaml").write_text(FILE)
    return lambda *more, **env: launch("fresh_command.py", "sweep", "a.yaml", *more, env=env)


@pytest.fixture
def refusal(sweep, launch, monkeypatch):
    monkeypatch.syspath_prepend(launch.scripts)
    monkeypatch.setattr(sys, "last_value", None, raising=False)
    return lambda *more: Commands()("sweep", "a.yaml", *more, status=2).stderr


def trials(directory="runs"):
    return json.loads(Path(directory, "sweep.json").read_text())["trials"]


def test_a_sweep_halves_survives_a_kill_and_can_be_extended(sweep, launch, refusal):
    printed = sweep("directory=whole").succeeds().stdout
    whole = trials("whole")
    rates = [float(each["values"]["lr"]) for each in whole]
    # Of up to five, only the best so far passes a rung. Here the highest rate is always the best.
    for number, each in enumerate(whole[:5]):
        expected = ("finished", 18) if rates[number] == max(rates[: number + 1]) else ("stopped", 2)
        assert (each["state"], each["step"]) == expected
    assert "stopped" in {each["state"] for each in whole}
    winner, value = f"trial-0{rates.index(max(rates))}", f"lr={max(rates)}"
    assert f"The best is {winner}" in printed and value in printed.splitlines()[-2]
    assert Commands().json("table", "whole")[0]["run"].endswith(winner)
    launch("command.py", "train", "a.yaml", value, "directory=alone").succeeds()
    assert rows("alone") == rows(f"whole/{winner}")

    killed = sweep("search.trials=4", HANG_AT=11)
    killed.wait_for_output("hanging")
    os.kill(killed.pid, signal.SIGKILL)
    sweep().succeeds()
    assert trials() == whole
    assert all(rows(run) == rows(Path("whole", run.name)) for run in Path("runs").glob("trial-*"))
    assert json.loads(Path("runs/trial-00/run.json").read_text())["restarts"] == 1

    assert "fault was 'none' and is now 'late'" in refusal("fault=late")
    assert "fit.best.minimize: valid/loss" in refusal("fit.best={maximize: valid/loss}")
    more = ("search.trials=7", "search.space.lr={choice: [0.3]}", "fit.steps=24")
    printed = sweep(*more).succeeds().stdout
    assert "search.space.lr was {log: [1e-3, 0.1]} and is {choice: [0.3]}" in printed
    assert [each["step"] for each in trials()] == [
        24 if each["state"] == "finished" else each["step"] for each in (*whole, whole[0])
    ]


def test_sweeps_share_the_trials_and_take_over_those_of_one_that_died(sweep):
    first = sweep(HANG_AT=11)
    first.wait_for_output("hanging")
    second = sweep("--jobs", 2)
    second.wait_for_output("Waiting for trial-00")
    os.killpg(first.pid, signal.SIGKILL)
    assert "6 trials: " in second.succeeds().stdout
    assert [each["number"] for each in trials()] == [*range(6)]
    assert [row["step"] for row in rows("runs/trial-00") if "train/x" in row] == [*range(1, 19)]


def test_a_signal_saves_the_trial_that_is_under_way(sweep):
    child = sweep(HANG_AT=1)
    child.wait_for_output("hanging")
    os.killpg(child.pid, signal.SIGTERM)
    Path("go-on").touch()
    assert child.wait() == 128 + signal.SIGTERM
    assert [each["state"] for each in trials()] == ["running"]
    assert json.loads(Path("runs/trial-00/run.json").read_text())["status"] == "paused"


def test_a_trial_that_diverges_crashes_or_fails_neither_ends_the_sweep_nor_wins(sweep):
    choices = "{lr: {choice: [0.01, 0.3]}, fault: {choice: [none, late, crash]}}"
    more = (f"search={{trials: 6, rungs: 0, space: {choices}}}", "fails_above=0.2")
    child = sweep(*more).succeeds()
    assert "6 trials: 1 diverged, 4 failed, 1 finished." in child.stdout
    assert child.stdout.splitlines()[-2].endswith("lr=0.01 fault=none")
    assert child.stderr.count("Traceback") == 1
    first = Commands().json("table", "runs")[0]
    assert (first["config"]["lr"], first["config"]["fault"]) == (0.01, "none")


def test_an_error_of_every_trial_stops_the_sweep_and_uses_up_no_trial(sweep):
    misspelt = sweep("fit.best.minimize=valid/los")
    assert misspelt.wait() == 2 and "Did you mean 'valid/loss'" in misspelt.stderr
    Path("broken").touch()
    child = sweep("search.trials=100")
    assert child.wait() == 1 and "failed alike" in child.stderr and len(trials()) <= 8
    Path("broken").unlink()
    sweep("search.trials=1").succeeds()
    assert {each["state"] for each in trials()} <= {"finished", "stopped"}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("search=null", "search is missing"),
        ("search.trails=3", "Did you mean 'search.trials'"),
        ("search.space.faults={choice: [a]}", "Did you mean 'fault'"),
        ("search.space.lr={logg: [1, 2]}", "Did you mean 'search.space.lr.log'"),
        ("search.space.lr={log: [0, 2]}", "needs 0 < low < high"),
        ("search.space.lr={choice: [1, fast]}", "lr must be a number, not 'fast'"),
        ("search.space.seed={uniform: [0, 4]}", "seed must be a whole number"),
        ("search.space.directory={choice: [a]}", "must be the same in all trials"),
        ("fit.best=null", "fit.best is missing"),
        ("lr=0.1", "no key to search"),
    ],
)
def test_a_mistake_in_the_search_is_named_before_any_directory_is_made(refusal, argument, message):
    assert message in refusal(argument)
    assert not Path("runs").exists()


def test_a_file_that_has_moved_is_no_change_and_another_file_is(tmp_path):
    for name, text in {"first": "a", "moved": "a", "other": "bb"}.items():
        (tmp_path / name).write_text(text)
    first, moved, other = (
        files_named({"data": str(tmp_path / name)}) for name in ("first", "moved", "other")
    )
    assert [len([*other_files(first, each)]) for each in (moved, other)] == [0, 1]


@pytest.mark.parametrize("sign", [1, -1])
def test_draws_stay_in_their_ranges_and_follow_the_goal(sign):
    space = b"{a: {x: {uniform: [0.999, 0.9999]}}, n: {int: [1, 3]}, c: {choice: [no, '1', [1]]}}"
    search, done = Search(parse(b"search: {trials: 1, space: %b}" % space, "file"), ()), []
    for number in range(25):
        values = search.draw(done, 0, sign)
        done.append(Trial(number, values, "", "finished", value=float(values["a.x"])))
    assert {each.values["c"] for each in done} == {"no", '"1"', "[1]"}
    assert {each.values["n"] for each in done} == {"1", "2", "3"}
    assert all(0.999 <= each.value <= 0.9999 for each in done)
    assert sign * (sum(each.value for each in done[15:]) / 10 - 0.99945) > 0
    assert [search.should_stop(sign * x, [sign, 3 * sign], sign) for x in (2, 4)] == [True, False]
