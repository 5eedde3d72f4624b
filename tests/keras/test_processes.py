"""Keras on several processes, and with packages missing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.compare import assert_close_runs, assert_same_run, rows

SCRIPT = Path(__file__).with_name("job.py")


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_exact_gives_the_same_bits_on_one_process_and_resized_to_two(backend, launch, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    launch(SCRIPT, backend, one, "exact:6", "resized:2", "loose:6").succeeds()
    two.mkdir()
    (one / "resized").rename(two / "resized")
    launch.job(2, SCRIPT, backend, two, "exact:6", "resized:6", "loose:6")
    assert {"train/auc", "diagnostics/noise_scale"} <= rows(one / "exact")[0].keys()
    assert_same_run(one / "exact", two / "exact")
    assert_same_run(one / "exact", two / "resized")
    assert_close_runs(one / "loose", two / "loose")


@pytest.mark.parametrize(
    ("missing", "advice"),
    [("keras", "`keras` extra"), ("tensorflow", "`jax`, `torch` or `tensorflow` extra")],
)
def test_a_missing_package_is_named_with_the_extra_that_has_it(missing, advice):
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            f"import sys; sys.modules[{missing!r}] = None; import treadle.keras",
        ],
        env={**os.environ, "KERAS_BACKEND": "tensorflow"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert advice in done.stderr.splitlines()[-1]
