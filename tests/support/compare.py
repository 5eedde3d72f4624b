"""Comparing runs, bit for bit."""

import json
from pathlib import Path

import pytest

import treadle


def untimed(row):
    return {name: value for name, value in row.items() if not name.startswith("time/")}


def rows(directory):
    return [untimed(row) for row in treadle.history(directory)]


def step_rows(directory):
    return [row for row in rows(directory) if "train/samples" in row]


def validated_steps(directory, name="valid/loss"):
    return [row["step"] for row in rows(directory) if name in row]


def checkpoints(directory):
    return sorted(Path(directory, "checkpoints").glob("step-*"))


def saved_steps(directory):
    return [int(path.name.removeprefix("step-")) for path in checkpoints(directory)]


def contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_same_weights(first, second):
    import torch  # Not above, because the tests of JAX also run without PyTorch.

    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def newest_weights(directory):
    from safetensors.torch import load_file

    return load_file(checkpoints(directory)[-1] / "model.safetensors")


def assert_close_runs(first, second, tolerance=1e-5):
    """The same history, but for rounding."""
    assert len(rows(first)) == len(rows(second)) > 0
    for one, other in zip(rows(first), rows(second), strict=True):
        assert one == pytest.approx(other, rel=tolerance, abs=tolerance, nan_ok=True)


def assert_same_run(first, second):
    """The same history, and the same tensors in the newest checkpoints."""
    # As text, so that NaN equals NaN.
    assert list(map(json.dumps, rows(first))) == list(map(json.dumps, rows(second)))
    one, other = checkpoints(first)[-1], checkpoints(second)[-1]
    assert one.name == other.name
    tensors = [{f.name: f.read_bytes() for f in c.glob("*.safetensors")} for c in (one, other)]
    assert tensors[0] == tensors[1]
