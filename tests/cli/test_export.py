"""`treadle export`."""

import copy
import csv
import errno
import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import treadle
from treadle.cli import export
from treadle.storage.checkpoint import commit, tensors
from treadle.storage.fs import files
from treadle.torch.adapter import ADAPTER

from tests.support.compare import assert_same_weights, checkpoints, contents
from tests.support.models import network, noisy, one_variable


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "model.safetensors"


def same(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def test_frozen_and_tied_weights_load_into_a_new_model(cli, tmp_path, out):
    def build():
        model = nn.Sequential(nn.Linear(4, 150), *(nn.Linear(150, 150) for _ in range(3)))
        model[1].requires_grad_(False)
        model[3].weight = model[2].weight
        return model

    run, model = noisy(tmp_path / "run", model=build())
    run.fit(steps=2)
    assert any((tmp_path / "run/frozen").iterdir())
    assert cli.json("export", tmp_path / "run", "-o", out)["steps"] == [2]
    (fresh := build()).load_state_dict(load_file(out))
    assert_same_weights(fresh, model)


def test_a_sharded_run_is_put_together(cli, sharded, out):
    assert "8 tensors, from step 2" in cli("export", sharded[0], "-o", out).stdout
    same(load_file(out), torch.load(sharded[1]))


def test_it_takes_the_newest_or_the_best_or_a_given_checkpoint(cli, tmp_path, out):
    run, _ = one_variable(directory=tmp_path)
    run.fit(steps=48, best=treadle.maximize("valid/loss"), checkpoint=treadle.every(epochs=1))
    for step, arguments in (
        (48, [tmp_path]),
        (16, [tmp_path, "--best"]),
        (32, [checkpoints(tmp_path)[1]]),
    ):
        cli("export", *arguments, "-o", out)
        assert load_file(out)["weight"].item() == pytest.approx(1 - 0.998**step, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_average_is_taken_in_wide_precision_with_the_newest_integers(cli, tmp_path, out, dtype):
    model = network().to(dtype)
    run, _ = noisy(
        tmp_path / "run", model=model, loss_fn=lambda m, batch: m(batch[0].to(dtype)).mean()
    )
    states = []
    for _ in range(3):
        run.train(1)
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        run.checkpoint()
        states.append(copy.deepcopy(model.state_dict()))
    cli("export", tmp_path / "run", "--average", 3, "-o", out)
    expected = {n: (sum(s[n].double() for s in states) / 3).to(dtype) for n in states[0]}
    same(load_file(out), expected | {"1.num_batches_tracked": torch.tensor(3)})


def test_every_bfloat16_is_averaged_with_its_neighbour_as_pytorch_rounds():
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    pair = every, every.roll(1)
    found = ADAPTER.from_raw(export.mean("w", [ADAPTER.to_raw(each, None) for each in pair]))
    expected = ((pair[0].double() + pair[1].double()) / 2).bfloat16()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_an_average_names_its_steps_and_needs_that_many(cli, finished, out):
    assert "mean of steps 8, 12" in cli("export", finished, "--average", 2, "-o", out).stdout
    refused = cli("export", finished, "--average", 4, "-o", out, status=2)
    assert "3 checkpoints, too few for --average 4" in refused.stderr


def test_what_safetensors_cannot_hold_is_named(cli, tmp_path, out):
    model = network()
    model.register_buffer("graph", torch.eye(2).to_sparse())
    model.register_buffer("phase", torch.ones(2, dtype=torch.complex128))
    noisy(tmp_path / "run", model=model)[0].checkpoint()
    remarks = cli("export", tmp_path / "run", "-o", out).stderr
    assert "dense tensors: graph" in remarks and "lacks: phase" in remarks
    assert load_file(out).keys() == model.state_dict().keys() - {"graph"}


def test_it_chooses_again_when_the_run_deletes_the_checkpoint(cli, finished, out, monkeypatch):
    doomed, describe = checkpoints(finished)[-1], files.describe

    def deleting(path):
        found = describe(path)
        if doomed.exists():
            commit.remove(doomed)
        return found

    monkeypatch.setattr(files, "describe", deleting)
    assert cli.json("export", finished, "-o", out)["steps"] == [8]


def test_a_csv_file_has_every_row_at_full_precision(cli, finished, tmp_path):
    assert cli.json("export", finished, "-o", tmp_path / "h.csv")["rows"] == 15
    with (tmp_path / "h.csv").open(newline="") as file:
        read = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
    assert read == treadle.history(finished)


def test_no_heading_is_a_formula(cli, tmp_path):
    data = treadle.Batches([1.0], 1)
    valid = dict.fromkeys(("=1+1", "@SUM(A1)", " -2", "+3", 'a,"b";=4'), data)
    run = treadle.Run(lambda b: {"x": -math.inf}, data, valid, directory=tmp_path / "r", sinks=[])
    run.fit(steps=1)
    cli("export", tmp_path / "r", "-o", tmp_path / "h.csv")
    with (tmp_path / "h.csv").open(newline="") as file:
        *_, row = csv.DictReader(file)
    names = ["'=1+1/x", "'@SUM(A1)/x", "' -2/x", "'+3/x", 'a,"b";=4/x']
    assert [row[name] for name in names] == ["-Infinity"] * 5


def test_a_full_disk_leaves_the_old_output_and_nothing_else(cli, finished, out, monkeypatch):
    def failing(path, arrays):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cli("export", finished, "-o", out)
    before = contents(out.parent)
    monkeypatch.setattr(tensors, "write", failing)
    assert "No space left" in cli("export", finished, "-o", out, status=2).stderr
    assert contents(out.parent) == before


def test_a_runs_own_files_are_never_overwritten(cli, finished, tmp_path):
    other = shutil.copytree(finished, tmp_path / "other")
    (tmp_path / "link.csv").symlink_to(finished / "metrics.jsonl")
    before = contents(tmp_path)
    for path in (
        checkpoints(finished)[0] / "model.safetensors",
        checkpoints(other)[0] / "state.safetensors",
        finished / "frozen/new.safetensors",
        tmp_path / "link.csv",
    ):
        assert "a run's own files" in cli("export", finished, "-o", path, status=2).stderr
    assert contents(tmp_path) == before
    cli("export", finished, "-o", finished / "model.safetensors")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "m.pt"], "must end in .safetensors"),
        (["-o", "m.safetensors", "--best", "--average", 2], "not both"),
        (["-o", "h.csv", "--best"], "gets the history"),
        (["-o", "m.safetensors", "--best"], "no best checkpoint"),
        (["-o", "m.safetensors"], "has no weights"),
        (["-o", "folder.csv"], "not a plain file"),
    ],
)
def test_mistakes_are_explained(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    os.mkdir("folder.csv")
    treadle.Run(lambda b: {}, treadle.Batches([1], 1), directory="run", sinks=[]).fit(steps=1)
    assert message in cli("export", "run", *arguments, status=2).stderr
    assert sorted(os.listdir()) == ["folder.csv", "run"]


def test_a_missing_checkpoint_is_explained(cli, finished, out):
    shutil.rmtree(finished / "checkpoints")
    assert "has no checkpoint" in cli("export", finished, "-o", out, status=2).stderr
    assert "or never saved" in cli("export", finished, "--best", "-o", out, status=2).stderr


RARE_FLOATS = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]


def test_floats_of_8_and_4_bits_load_in_pytorch_with_their_types(cli, tmp_path, out):
    def make(start, directory=None, **options):
        model, content = network(), torch.arange(start, start + 6, dtype=torch.uint8).view(2, 3)
        for name in RARE_FLOATS:
            model.register_buffer(name, content.clone().view(getattr(torch, name)))
        return noisy(directory, model=model, valid=None, **options)[0], model.state_dict()

    run, expected = make(1, tmp_path / "run")
    run.fit(steps=1)
    assert cli.json("export", tmp_path / "run", "-o", out)["as_bytes"] == []
    resumed, started = make(1, tmp_path / "run")[1], make(9, start_from=treadle.weights(out))[1]
    for found in (load_file(out), resumed, started):
        for name in RARE_FLOATS:
            assert found[name].dtype == getattr(torch, name)
            assert torch.equal(found[name].view(torch.uint8), expected[name].view(torch.uint8))


@pytest.mark.parametrize("name", RARE_FLOATS)
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_a_rare_float_is_read_back_whether_it_was_stored_as_bytes_or_not(tmp_path, name, shape):
    content = torch.ones(shape, dtype=torch.uint8)
    arrays = {"bytes": content.flatten(), "typed": content.view(getattr(torch, name))}
    tensors.write(tmp_path / "a", {key: ADAPTER.to_raw(each, None) for key, each in arrays.items()})
    for key in arrays:
        found = ADAPTER.from_raw(tensors.pick(tensors.read(tmp_path / "a"), key, name, shape))
        assert found.dtype == getattr(torch, name) and torch.equal(found.view(torch.uint8), content)
