"""What a learner's adapter provides.

Every file in `adapters/` is one. Name it so that it hides no package, as in `on_jax.py`. It has:

    VARIANTS = {"keras-jax": {"KERAS_BACKEND": "jax"}, ...}
        A literal, which is read without importing the file. Each entry runs the suite in a
        process of its own, with these environment variables.
    SECOND_MOMENT = "nu"
        Adam's average of squared gradients, as `Diagnostics(optimizer_fields=)` names it.
    def build(problem: Problem) -> Built
        A new learner each time, with default settings but for those in `problem`.

One variant runs with `pytest tests/conformance -k keras-jax`. With `TREADLE_TEST_DEVICE=cuda` the
suite runs on a GPU, as it does in `make gpu-check`. The variant `second-device` runs it on
`tests/support/second_device.py`.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import treadle

DEVICE = os.environ.get("TREADLE_TEST_DEVICE", "cpu")

Layers = Sequence[tuple[np.ndarray, np.ndarray | None]]
"""Each dense layer's kernel, of shape (inputs, outputs), and its bias if it has one."""


@dataclass(frozen=True)
class Problem:
    """A float32 network of dense layers with tanh between them, under mean squared error.

    A batch is NumPy's `(x, y)`, of shapes (samples, inputs) and (samples, outputs), and the loss
    is the mean over all elements of `(model(x) - y) ** 2`, with the default weight.

    With `masked`, a batch is `(x, y, mask)`, and all three have an axis of tokens after that of
    samples. The loss is the mean over the tokens whose mask is 1, and its weight is their number.
    To a compiled model, that is a sample weight under the reduction "mean_with_sample_weight".

    With `noisy`, batch normalization comes before each tanh, and dropout at 0.25 after it.

    Both optimizers have their usual defaults: no momentum for SGD, and 0.9 and 0.999 for Adam.

    `report(y)` gives reducers by name, to be reported for every micro-batch, in training and in
    validation. It only wraps `y`, so it can be traced. A compiled model can hand them to
    `treadle.log` from its loss.
    """

    layers: Layers
    optimizer: Literal["sgd", "adam"] = "sgd"
    rate: float = 0.1
    masked: bool = False
    noisy: bool = False
    report: Callable[[Any], dict[str, treadle.Metric]] | None = None
    diagnostics: treadle.Diagnostics | None = None


@dataclass(frozen=True)
class Built:
    """`layers()` copies the present weights. `names` are theirs in `model.safetensors`."""

    learner: Any
    layers: Callable[[], Layers]
    names: Sequence[tuple[str, str | None]]
