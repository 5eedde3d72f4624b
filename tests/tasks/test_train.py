"""`treadle train`."""

import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import treadle
from treadle.tasks.job import Job
from treadle.tasks.stored import settings_of, stored_config

from tests.support.commands import Commands
from tests.support.compare import assert_same_run, contents, rows, step_rows
from tests.tasks.scripts import line

FILE = """\
task: tests.tasks.scripts.line:line
directory: run
seed: 3
sinks: []
optimizer: {lr: 3e-2}
fit: {steps: 8, validate: {steps: 4}, best: {minimize: valid/loss, patience: 3}}
search: {is: not read}
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "last_value", None, raising=False)
    Path("a.yaml").write_text(FILE)
    return lambda *more, status=0: Commands()("train", "a.yaml", *more, status=status).stderr


def test_a_file_gives_the_bits_of_the_script_on_any_number_of_processes(train, launch):
    treadle.seed(3)
    task = line.line(line.Optimizer(lr=0.03), line.Data(), None)
    run = treadle.Run(
        task.learner, task.train, task.valid, directory="script", exact=True, sinks=[]
    )
    run.fit(steps=8, validate=treadle.every(steps=4))

    train("exact=true", "fit.steps=4")
    train(
        "exact=true",
        "data.workers=2",
        "stall_timeout=600",
        "keep={last: 1}",
        "sinks=[{console: {every: 2}}]",
    )
    assert_same_run("script", "run")
    launch.job(2, "command.py", "train", "a.yaml", "exact=true", "directory=two")
    assert_same_run("script", "two")
    config = stored_config(Path("run"))
    assert config["optimizer"] == {"name": "SGD", "lr": 0.03} and config["fit"]["steps"] == 8


def test_other_settings_are_refused_by_name_unless_they_are_allowed(train):
    train("decay=true")
    before = contents("run")
    for change, message in {
        "optimizer.lr=0.5": "optimizer.lr was 0.03 and is now 0.5",
        "data.notes.new=1": "data.notes.new was None and is now '1'",
        "seed=null": "seed was 3 and is now 0",
        "fit.steps=12": """add "allow_changes=['schedule']\"""",
    }.items():
        assert message in train("decay=true", change, status=2)
    assert contents("run") == before
    train("decay=true", "fit.steps=12", "data.notes.new=1", "allow_changes=[schedule, data.notes]")
    assert rows("run")[-1]["step"] == 12


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("diretcory=x", "Did you mean 'directory'"),
        ("epochs=1", "Did you mean 'fit.epochs'"),
        ("optimizer.rl=1", "Did you mean 'optimizer.lr'"),
        ("fit.epoch=1", "Did you mean 'fit.epochs'"),
        ("fit.validate={minutes: 1}", "Write validate={steps: ...}"),
        ("fit={steps: 1, recover: true, checkpoint: null}", "recover needs"),
        ("fit={}", "fit has no limit"),
        ("fit.best={patience: 1}", "fit.best: Give either minimize or maximize"),
        ("fit.best.minimize=test/loss", "test/loss"),
        ("sinks=[os.system]", "no sink 'os.system'"),
        ("sinks={wandb: {settings: {}}}", "no setting sinks.wandb.settings"),
        ("data.batch_size=0", "scripts/line.py, line"),
        ("task=seq2sec", "Did you mean 'seq2seq'"),
        ("task=absent.module:f", "no module 'absent'"),
        ("task=tests.tasks.scripts.line:lien", "Did you mean 'line'"),
        ("task=os:getcwd", "standard library"),
    ],
)
def test_a_mistake_is_named_before_any_directory_is_made(train, argument, message):
    assert message in train(argument, status=2)
    assert not Path("run").exists()


def test_recover_skips_the_batch_that_spoils_the_weights(train):
    limits = "fit={steps: 120, recover: true, validate: null}"
    train("task=tests.tasks.scripts.line:spiking", limits, "optimizer.lr=0.1")
    steps = step_rows("run")
    assert [row["step"] for row in steps if row.get("train/skipped")] == [80]
    assert steps[-1]["train/loss"] < 0.1


@dataclass
class Length:
    steps: int


def unannotated(fit, seed):
    raise LookupError(fit.steps, fit.epochs, seed)


def unreadable(fit: "OnlyForCheckers", dtype: "torch.dtype | None" = None):  # noqa: F821
    raise LookupError(fit.steps, dtype)


def as_dict(fit: dict):
    raise LookupError(fit)


def as_own(fit: Length, deterministic: str = "its own"):
    raise LookupError(fit, deterministic)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("unannotated", (8, None, 0)),
        ("unreadable", (8, None)),
        ("as_dict", ({"steps": 8, "validate": {"steps": 2}},)),
        ("as_own", (Length(8), "its own")),
    ],
)
def test_a_task_gets_the_fit_section_in_the_form_that_it_asks_for(name, expected):
    with pytest.raises(LookupError) as caught:
        Job({"task": f"{__name__}:{name}", "fit": {"steps": 8, "validate": {"steps": 2}}}).task()
    assert caught.value.args == expected


def meddling(optimizer: dict, data: line.Data, table: Path = Path("first")):
    data.notes["size"] = "found out"
    return line.line(line.Optimizer(optimizer.pop("name"), **optimizer), data, None)


def test_a_task_may_change_its_arguments_and_a_file_may_move_but_not_become_another(train):
    for name, text in {"first": "a", "moved": "a", "other": "b"}.items():
        Path(name).write_text(text)
        Path(f"{name}s").mkdir()
        Path(f"{name}s", text).touch()
    common = (f"task={__name__}:meddling", "optimizer.name=SGD", "fit.steps=1")
    for s in ("", "s"):
        train(*common, f"directory=run{s}", f"table=first{s}")
        assert "table was" in train(*common, f"directory=run{s}", f"table=other{s}", status=2)
        train(*common, f"directory=run{s}", f"table=moved{s}")


def anything(**options): ...


def test_a_key_that_a_function_of_any_keywords_gains_or_loses_is_a_change():
    common = {"task": f"{__name__}:anything", "fit": {"steps": 8}}
    old = settings_of(Job(common | {"a": {"b": 1}, "same": 1}).values)
    found = Job(common | {"c": 2, "same": 1}).refused(old)
    assert {each.name for each in found} == {"config.a.b", "config.c"}


def test_it_ends_as_a_script_does_on_the_users_error_and_on_a_signal(launch, tmp_path):
    (tmp_path / "a.yaml").write_text("{task: parabola:parabola, lr: .1, directory: run}")
    command = ("command.py", "train", "a.yaml", "fit.steps=9")
    failed = launch(*command, "fault=raises")
    assert failed.wait() == 1 and 'raise OSError("the task is broken")' in failed.stderr

    child = launch(*command, env={"HANG_AT": 5})
    child.wait_for_output("hanging")
    child.process.terminate()
    (tmp_path / "go-on").touch()
    assert child.wait() == 128 + signal.SIGTERM
    assert "Resumed" in launch(*command).succeeds().stderr


def test_a_framework_that_the_function_imports_is_seeded_too(launch, tmp_path):
    (tmp_path / "a.yaml").write_text("{task: parabola:late_import, seed: 5, fit: {steps: 1}}")
    printed = launch("fresh_command.py", "train", "a.yaml").succeeds().stdout
    treadle.seed(5)
    assert float(printed.split()[-1]) == line.torch.rand(1).item()
