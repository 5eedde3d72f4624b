"""Keras on several processes, and with packages missing."""

import pytest

from tests.support.compare import assert_close_runs, assert_same_run, rows


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_exact_gives_the_same_bits_on_one_process_and_resized_to_two(backend, launch, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    launch("train.py", backend, one, "exact:6", "resized:2", "loose:6").succeeds()
    two.mkdir()
    (one / "resized").rename(two / "resized")
    launch.job(2, "train.py", backend, two, "exact:6", "resized:6", "loose:6")
    assert {"train/auc", "diagnostics/noise_scale"} <= rows(one / "exact")[0].keys()
    assert_same_run(one / "exact", two / "exact")
    assert_same_run(one / "exact", two / "resized")
    assert_close_runs(one / "loose", two / "loose")


@pytest.mark.parametrize(
    ("missing", "advice"),
    [("keras", "`keras` extra"), ("tensorflow", "`jax`, `torch` or `tensorflow` extra")],
)
def test_a_missing_package_is_named_with_the_extra_that_has_it(launch, missing, advice):
    assert advice in launch.fresh(
        "without_package.py", missing, env={"KERAS_BACKEND": "tensorflow"}
    )
