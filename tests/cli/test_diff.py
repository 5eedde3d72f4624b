"""`treadle diff`, and the comparison behind it."""

import math
import shutil

import pytest
import torch
from torch import nn

import treadle
from treadle.cli.diff import compare

from tests.support.models import network, noisy, one_variable


def logging(directory, values, **options):
    """A run that reports these values as `train/x`, one a step."""
    data = treadle.Batches(values, 1, shuffle=False)
    run = treadle.Run(lambda batch: {"x": batch[0]}, data, directory=directory, sinks=[])
    run.fit(epochs=1, **options)
    return directory


def saved(directory, model):
    noisy(directory, model=model)[0].checkpoint()
    return directory


def test_a_resumed_run_is_the_same_as_an_unbroken_one(cli, finished, tmp_path):
    for steps in (8, 12):
        noisy(tmp_path / "resumed")[0].fit(steps=steps)
    assert cli("diff", finished, tmp_path / "resumed").stdout == (
        "History: the same.\nWeights at step 12: the same, bit for bit.\n"
    )


def test_it_names_the_first_step_and_metric_and_the_tensors(cli, tmp_path):
    for name, lr in (("a", 0.25), ("b", 0.125)):
        one_variable(lr=0.25, directory=tmp_path / name)[0].fit(steps=2, validate=None)
        run, model = one_variable(lr=0.25, directory=tmp_path / name)
        nn.init.constant_(model.weight, lr)
        run.fit(steps=4, validate=None)
    assert cli.json("diff", tmp_path / "a", tmp_path / "b", status=1) == {
        "same": False,
        "step": 3,
        "metric": "train/loss",
        "metrics": ["train/loss", "train/grad_norm"],
        "values": [0.75**2, 0.875**2],
        "tensors": ["weight"],
        "checkpoints": [4, 4],
        "journals": [[], []],
        "settings": {},
    }
    printed = cli("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
    assert "step 3, in train/loss" in printed and "0.765625" in printed
    assert "1 tensor: weight" in printed


def test_nan_equals_nan_and_nothing_else(cli, tmp_path):
    a, b = (logging(tmp_path / name, [1.0, math.nan]) for name in "ab")
    assert compare(a, b).same
    other = logging(tmp_path / "c", [1.0, math.inf])
    assert cli.json("diff", a, other, status=1)["values"] == ["NaN", "Infinity"]


def test_a_shorter_run_parts_at_the_first_row_that_it_lacks(tmp_path):
    short, long = logging(tmp_path / "a", [1.0, 2.0]), logging(tmp_path / "b", [1.0, 2.0])
    history = short / "metrics.jsonl"
    history.write_text(history.read_text().splitlines(keepends=True)[0])
    found = compare(short, long)
    assert (found.same, found.step, found.metric, found.values) == (False, 2, "train/x", (None, 2))


def test_a_validation_that_only_one_run_did_is_named(finished, tmp_path):
    noisy(tmp_path / "other")[0].fit(steps=12, validate=treadle.every(steps=8))
    found = compare(tmp_path / "other", finished)
    assert (found.step, found.metric, found.values[0], found.tensors) == (4, "valid/loss", None, ())


def test_weights_are_compared_by_their_bytes(tmp_path):
    models = [network() for _ in range(3)]
    for model, zero in zip(models, (0.0, 0.0, -0.0), strict=True):
        nn.init.constant_(model[0].bias, math.nan)
        nn.init.constant_(model[4].bias, zero)
    a, b, c = (saved(tmp_path / str(number), model) for number, model in enumerate(models))
    assert compare(a, b).same
    assert (compare(a, c).same, compare(a, c).step, compare(a, c).tensors) == (
        False,
        None,
        ("4.bias",),
    )


def test_frozen_weights_are_compared_like_any_others(tmp_path):
    models = [network(width=5000) for _ in range(3)]
    for model in models[1:]:
        model[0].requires_grad_(False)
    models[2][0].weight[-1, -1] += 1
    plain, frozen, changed = (saved(tmp_path / str(n), model) for n, model in enumerate(models))
    assert any((frozen / "frozen").iterdir())
    assert compare(plain, frozen).same
    assert compare(frozen, changed).tensors == ("0.weight",)


def test_sharded_and_tied_weights_equal_whole_and_untied_ones(sharded, tmp_path):
    model = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 2))
    model.load_state_dict(torch.load(sharded[1]))
    assert compare(sharded[0], saved(tmp_path / "whole", model)).tensors == ()
    model[2].weight.data[-1, -1] += 1
    assert compare(sharded[0], saved(tmp_path / "changed", model)).tensors == ("2.weight",)


def test_sparse_buffers_and_names_on_one_side_are_compared(tmp_path):
    models = [network() for _ in range(3)]
    for model, scale in zip(models, (1, 1, 2), strict=True):
        model.register_buffer("graph", (scale * torch.eye(2)).to_sparse())
    models[2].register_buffer("extra", torch.ones(1))
    a, b, c = (saved(tmp_path / str(number), model) for number, model in enumerate(models))
    assert compare(a, b).same
    assert compare(a, c).tensors == ("graph", "extra")


def test_it_says_when_there_are_no_weights_to_compare(cli, finished, tmp_path):
    a, b = (logging(tmp_path / name, [1.0], checkpoint=None) for name in "ab")
    assert "neither run has a checkpoint" in cli("diff", a, b).stdout
    bare = shutil.copytree(finished, tmp_path / "bare", ignore=shutil.ignore_patterns("step-*"))
    assert "bare has no checkpoint" in cli("diff", finished, bare, status=1).stdout


def test_a_half_written_row_is_left_out_and_a_damaged_one_is_an_error(finished, tmp_path):
    live = shutil.copytree(finished, tmp_path / "live")
    with (live / "metrics.jsonl").open("a", buffering=1) as file:
        print('{"step": 13, "epo', end="", file=file, flush=True)
        assert compare(finished, live).same
        print(file=file)
    with pytest.raises(treadle.StorageError, match="Line 16 of .* is not a row"):
        compare(finished, live)
