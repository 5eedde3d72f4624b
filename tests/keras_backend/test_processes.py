"""Keras on several processes, and with packages missing."""

import os
import subprocess
import sys

import pytest

from support.compare import assert_close_runs, assert_same_run, rows
from support.compiling import QUICK_ENVIRONMENT

SCRIPT = f"import os; os.environ.update({QUICK_ENVIRONMENT})"
SCRIPT += """
import sys
os.environ["KERAS_BACKEND"], folder = sys.argv[1:3]
import support.lean_keras
import keras, numpy as np, treadle, treadle.keras
from keras import layers

treadle.keras.setup()
random = np.random.default_rng(0)
x = random.normal(size=(20, 4)).astype(np.float32)
y = (x[:, :1] > 0).astype(np.float32)
for job in sys.argv[3:]:
    name, steps = job.split(":")
    # Each process has other initial weights, and the main one's must win.
    treadle.seed(int(os.environ.get("RANK", 0)))
    hidden = [layers.Dense(6, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = keras.Sequential([*hidden, layers.Dense(1, "sigmoid")])
    metrics = ["accuracy", keras.metrics.AUC(name="auc")]
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "binary_crossentropy", metrics=metrics)
    exact = name != "loose"
    learner = treadle.keras.Learner(
        model, predictions=["test"], diagnostics=treadle.Diagnostics(ema=0.5) if exact else None
    )
    # An epoch's last step, and the validation, leave a process without a micro-batch.
    train = treadle.Batches((x, y), 16, micro_batch_size=4)
    valid = treadle.Batches((x[:4], y[:4]), 4)
    run = treadle.Run(learner, train, valid, directory=f"{folder}/{name}", exact=exact, sinks=[])
    if run.resumed:
        assert 0 <= run.evaluate(valid)["test/auc"] <= 1
    run.fit(steps=int(steps))
    if exact:
        found = run.evaluate(treadle.Batches(x, 4))["test/predictions"]
        np.testing.assert_allclose(found, keras.ops.convert_to_numpy(model(x)), atol=1e-6)
"""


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
