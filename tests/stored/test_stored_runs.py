"""Runs that an earlier Treadle wrote still open whole, and go on."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.support import compare

HERE = Path(__file__).parent
STATE = ("step", "epoch", "weights", "learner", "metrics", "validation", "fit", "tracked")


def leaves(checkpoint):
    """Each value of a checkpoint's state by its path, read without Treadle."""
    arrays = {path.name: load_file(path) for path in checkpoint.glob("*.safetensors")}

    def walk(path, tree):
        if isinstance(tree, dict) and tree.get("$") == "array":
            array = arrays[tree["file"]][tree["key"]]
            yield path, (array.dtype, array.shape, array.tobytes())
        elif isinstance(tree, dict | list):
            for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
                yield from walk((*path, key), item)
        else:
            yield path, tree

    fields = json.loads((checkpoint / "manifest.json").read_text())
    return dict(walk((), {name: fields[name] for name in STATE}))


@pytest.mark.parametrize("framework", ["torch", "jax", "keras"])
def test_a_stored_run_is_restored_exactly_and_goes_on(tmp_path, launch, framework):
    directory = shutil.copytree(HERE / framework, tmp_path / "run")
    child = launch("resume.py", framework, directory, tmp_path / "again").succeeds()
    assert "TreadleWarning" not in child.stderr
    stored, restored = leaves(compare.checkpoints(HERE / framework)[-1]), leaves(tmp_path / "again")
    # A later version may store more.
    assert {path: restored.get(path) for path in stored} == stored
    expected = list(map(json.loads, (HERE / f"{framework}.jsonl").read_text().splitlines()))
    for found, row in zip(compare.rows(directory), expected, strict=True):
        # Processors differ in their last bits.
        assert {name: found[name] for name in row} == pytest.approx(row, rel=1e-4)
    best = min(row["valid/loss"] for row in expected if "valid/loss" in row)
    assert float(child.stdout) == pytest.approx(best, rel=1e-4)
