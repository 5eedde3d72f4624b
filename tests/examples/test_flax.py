from pathlib import Path

import pytest

import treadle

from tests.support.compare import assert_same_run, newest_weights
from tests.support.compiling import QUICK_ENVIRONMENT

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "kernel", "mean"),
    [
        ("flax_linen.py", "Dense_0.kernel", "state.batch_stats.BatchNorm_0.mean"),
        ("flax_nnx.py", "hidden.kernel", "norm.mean"),
    ],
)
def test_it_learns_and_resumes_to_the_same_bits(launch, tmp_path, name, kernel, mean):
    env = {"JAX_PLATFORMS": "cpu", **QUICK_ENVIRONMENT}
    child = launch("whole_and_in_parts.py", EXAMPLES / name, env=env).succeeds()
    assert "parts at step 23." in child.stderr
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert treadle.history(tmp_path / "whole")[-1]["valid/accuracy"] > 0.8
    weights = newest_weights(tmp_path / "whole")
    assert weights[kernel].shape == (64, 128)
    assert weights[mean].any()
