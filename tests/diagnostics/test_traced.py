"""Diagnostics inside compiled functions, which fail at any read from the device."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from tests.support.processes import TIMEOUT


@pytest.mark.parametrize("library", ["jax", "tensorflow"])
def test_two_traces_give_numpys_values(launch, library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed.")
    command = [sys.executable, launch.scripts / "traced.py", library]
    env = {**os.environ, "KERAS_BACKEND": library}
    child = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert child.returncode == 0 and "AutoGraph" not in child.stderr, child.stderr
    found, expected = json.loads(child.stdout)
    assert found["traces"] == 2
    assert found["values"] == [pytest.approx(step, rel=1e-5) for step in expected["values"]]
    assert len(found["values"][-1]) == 6 * 2 + 5
    assert found["wrapped"] == [2, 6, 36 / 4]
