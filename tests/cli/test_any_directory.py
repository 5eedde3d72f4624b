"""What all the reading commands have in common."""

import json
import os

import pytest

import treadle

from tests.support.compare import checkpoints, contents

COMMANDS = {
    "status": ["status", "{}"],
    "report": ["report", "{}", "-o", "out.html"],
    "diff": ["diff", "{}", "{}"],
    "verify": ["verify", "{}"],
    "weights": ["export", "{}", "-o", "out.safetensors"],
    "history": ["export", "{}", "-o", "out.csv"],
}
each_command = pytest.mark.parametrize("command", COMMANDS)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def line(command, directory):
    return [word.format(directory) for word in COMMANDS[command]]


@each_command
def test_what_is_not_a_run_is_refused_by_name(cli, command, tmp_path):
    os.mkdir("empty")
    (tmp_path / "foreign/checkpoints/step-000000001").mkdir(parents=True)
    for name in ("file", "foreign/run.json", "foreign/metrics.jsonl"):
        (tmp_path / name).write_text('{"step": 1}\n')
    before = contents(tmp_path)
    for name, problem in (
        ("missing", "does not exist"),
        ("empty", "is empty"),
        ("file", "is a file"),
        ("foreign", "holds no run"),
    ):
        refused = cli(*line(command, name), "--json", status=2)
        assert f"{name} {problem}" in refused.stderr and refused.stdout == ""
    assert contents(tmp_path) == before and not os.path.exists("missing")


@each_command
def test_it_has_help_prints_json_and_leaves_the_run_alone(cli, command, finished):
    def state():
        return contents(finished), [path.stat().st_mtime_ns for path in finished.glob("**")]

    before = state()
    assert cli.json(*line(command, finished))
    assert state() == before
    assert "JSON" in cli(COMMANDS[command][0], "--help").stdout


@pytest.mark.parametrize(
    ("file", "statuses"),
    [
        ("run.json", [1, 0, 0, 0, 0, 0]),
        ("metrics.jsonl", [0, 0, 2, 1, 0, 2]),
        ("manifest.json", [0, 0, 2, 1, 2, 0]),
        ("model.safetensors", [0, 0, 2, 1, 2, 0]),
    ],
)
def test_damage_stops_only_the_commands_that_need_the_file(cli, finished, file, statuses):
    folder = finished if (finished / file).exists() else checkpoints(finished)[-1]
    (folder / file).write_bytes(b'\xff\x00[1]\n{"step": "x"}\n')
    for command, status in zip(COMMANDS, statuses, strict=True):
        done = cli(*line(command, finished), status=status)
        assert status != 2 or file in done.stderr
    assert not [name for name in os.listdir() if name.endswith(".partial")]


def test_a_run_that_has_done_nothing_yet_can_be_read(cli):
    treadle.Run(lambda batch: {}, treadle.Batches([1], 1), directory="new", sinks=[]).execute([])
    for command, status in zip(COMMANDS, [0, 0, 0, 1, 2, 0], strict=True):
        assert cli(*line(command, "new"), status=status).output


def test_a_live_run_that_keeps_replacing_its_checkpoints_can_be_read(cli, launch, tmp_path):
    child = launch("keep_saving.py", tmp_path / "live")
    child.wait_for_output("saved")
    for command in ("history", "report"):
        cli(*line(command, "live"))
    for _ in range(10):
        assert cli.json("status", "live")["status"] == "running"
        for command in ("verify", "weights"):
            cli(*line(command, "live"))
    assert child.process.is_alive()


def test_names_cannot_steer_the_terminal(cli):
    name = "\x1b[2J[red]x\udc80"
    for directory, value in (("a\x1b[2J", 1), ("b", 2)):
        data = treadle.Batches([value], 1)
        treadle.Run(lambda b: {name: b[0]}, data, directory=directory, sinks=[]).fit(steps=1)
    for done in (cli("status", "a\x1b[2J"), cli("diff", "a\x1b[2J", "b", status=1)):
        assert r"a\x1b[2J" in done.stdout and r"train/\x1b[2J[red]x\udc80" in done.stdout
    for command in ("report", "history"):
        cli(*line(command, "b"))


def test_no_command_imports_a_framework(finished, launch):
    lines = [line(command, finished) for command in COMMANDS]
    lines.append([*line("weights", finished), "--average", "2"])
    assert launch.fresh("list_frameworks.py", json.dumps(lines)).endswith("{0} set()\n")
