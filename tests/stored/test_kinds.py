"""Stored runs of each kind of data, model and directory open whole, and go on at their place."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import treadle

from tests.stored import kinds
from tests.support import compare, stores
from tests.support.commands import Commands

HERE = Path(__file__).parent
MASKS = {"store": "train/a/mask"}
cli = Commands()


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Copies a stored run, and gives the copy's path or address."""
    monkeypatch.setenv(stores.VARIABLE, str(tmp_path / "store"))

    def copied(name):
        path = shutil.copytree(HERE / name, tmp_path / name)
        return "strict://run" if name == "store" else path

    return copied


def trained_weights(name):
    return load_file(HERE / f"{name}.safetensors")


def assert_holds(found, expected):
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)


def assert_each_sample_once_an_epoch(directory, mask="train/mask"):
    rows = compare.step_rows(directory)
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    # A sum of n powers of two has n ones only if no two are equal.
    assert [int(row[mask]).bit_count() for row in rows] == [row["train/samples"] for row in rows]
    seen, epochs = 0, 0
    for row in rows:
        assert not seen & int(row[mask])
        seen |= int(row[mask])
        if seen == 2**kinds.SAMPLES - 1:
            seen, epochs = 0, epochs + 1
    assert (seen, epochs) == (0, kinds.EPOCHS)


@pytest.mark.parametrize("name", ["stream", "tokens", "loader", "frozen", "shards", "store"])
def test_the_commands_read_a_stored_run_and_leave_it_as_it_is(copy, tmp_path, name):
    directory, step = copy(name), 5 if name == "stream" else 3
    before = compare.contents(tmp_path / name)
    assert [row["step"] for row in compare.step_rows(directory)] == list(range(1, step + 1))
    assert cli.json("verify", directory)["checkpoints"][-1]["name"] == f"step-{step:09d}"
    assert cli.json("status", directory, status=int(name == "stream"))["step"] == step
    assert cli.json("diff", directory, directory)["same"]
    assert cli.json("export", directory, "-o", tmp_path / "rows.csv")["rows"] >= step
    cli("report", directory, "-o", tmp_path / "report.html")
    assert MASKS.get(name, "train/mask") in (tmp_path / "report.html").read_text()
    assert compare.contents(tmp_path / name) == before


@pytest.mark.parametrize("name", ["loader", "frozen", "shards", "store"])
def test_the_weights_of_a_stored_run_are_exported(copy, tmp_path, name):
    cli("export", copy(name), "-o", tmp_path / "out.safetensors")
    assert_holds(load_file(tmp_path / "out.safetensors"), trained_weights(name))


@pytest.mark.parametrize("name", ["tokens", "loader", "frozen", "shards", "store"])
def test_a_stored_run_goes_on_with_no_sample_repeated_or_lost(copy, name):
    directory = copy(name)
    stored = treadle.history(directory)
    run, model = getattr(kinds, name)(directory)
    assert (run.resumed, run.step) == (True, 3)
    assert_holds(model.state_dict(), trained_weights(name))
    kinds.fit(run)
    assert treadle.history(directory)[: len(stored)] == stored
    assert_each_sample_once_an_epoch(directory, MASKS.get(name, "train/mask"))
    assert cli.json("verify", directory)["sound"]


def test_stored_shards_go_on_sharded(copy, launch):
    directory = copy("shards")
    launch.job(2, HERE / "kinds.py", directory)
    assert_each_sample_once_an_epoch(directory)


def test_a_stream_goes_on_in_mid_buffer_and_makes_its_pending_calls(copy):
    run, calls = kinds.stream(copy("stream"))
    assert calls.made[-1] == ["before", 5]
    kinds.fit(run)
    assert_each_sample_once_an_epoch(run.directory)
    names = [["before", "after", "even"], ["before", "after"]]
    assert calls.made == [[name, step] for step in range(1, 21) for name in names[step % 2]]


def test_the_average_and_the_schedule_go_on(copy, tmp_path):
    run, model = kinds.tokens(copy("tokens"))
    average = compare.newest_weights(HERE / "tokens")
    run.train(1)
    assert run.metrics["train/lr"] == pytest.approx(0.05 * 0.9**3)
    expected = {name: (average[name] + value) / 2 for name, value in model.state_dict().items()}
    torch.testing.assert_close(load_file(run.checkpoint().path / "model.safetensors"), expected)


def test_another_schedule_is_refused_though_no_rates_were_recorded(copy, monkeypatch):
    stock = torch.optim.lr_scheduler.ExponentialLR
    monkeypatch.setattr(torch.optim.lr_scheduler, "ExponentialLR", lambda made, _: stock(made, 0.5))
    with pytest.raises(treadle.UsageError, match=r"gamma was 0\.9 and is now 0\.5"):
        kinds.frozen(copy("frozen"))


def test_a_buffer_outside_the_state_dict_comes_back(copy):
    run, model = kinds.loader(copy("loader"))
    assert model.seen == 3 * 4
    kinds.fit(run)
    assert kinds.loader(run.directory)[1].seen == kinds.EPOCHS * kinds.SAMPLES


def test_old_and_new_checkpoints_share_frozen_weights_and_an_old_best(copy, tmp_path):
    run, model = kinds.frozen(directory := copy("frozen"), keep=1)
    (shared,) = (directory / "frozen").iterdir()
    written = shared.stat().st_mtime_ns
    assert kinds.fit(run).best.step == 2
    assert compare.saved_steps(directory) == [2, 10]
    assert [path.stat().st_mtime_ns for path in (directory / "frozen").iterdir()] == [written]
    old = load_file(HERE / "frozen/checkpoints/step-000000002/model.safetensors")
    with run.best_weights():
        assert_holds(model.state_dict(), old)
    out, table = tmp_path / "out.safetensors", {"table": torch.full((128, 128), 0.5)}
    cli("export", directory, "--best", "-o", out)
    assert_holds(load_file(out), old | table)
    cli("export", directory, "--average", 2, "-o", out)
    mean = {name: (value + model.state_dict()[name]) / 2 for name, value in old.items()}
    torch.testing.assert_close(load_file(out), mean | table)


@pytest.mark.parametrize("only_weights", [False, True])
def test_a_new_run_starts_from_a_stored_one(copy, tmp_path, only_weights):
    start = treadle.weights(copy("loader")) if only_weights else copy("loader")
    run, model = kinds.loader(tmp_path / "new", start_from=start)
    assert run.step == (0 if only_weights else 3)
    assert_holds(model.state_dict(), trained_weights("loader"))


def test_a_cross_validation_keeps_its_finished_fold_and_goes_on_in_the_next(copy):
    result, began = kinds.folds(directory := copy("folds"))
    assert began == {1: 3}
    assert [fold["steps"] for fold in result.folds] == [10, 10]
    assert result.predictions["tested"].tolist() == [0, 1, 2, 3]
    for fold in ("fold-00", "fold-01"):
        assert_each_sample_once_an_epoch(directory / fold)


def test_the_stored_runs_are_still_of_the_first_format():
    versions = [json.loads(path.read_text())["format"] for path in HERE.rglob("manifest.json")]
    assert set(versions) == {1}
