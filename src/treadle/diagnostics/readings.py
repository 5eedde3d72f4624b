"""A step's diagnostics on their way to the history."""

import math
from collections.abc import Sequence
from typing import Any, Self

from treadle.core import frameworks
from treadle.diagnostics.options import NOISE_SCALE
from treadle.metrics.metric import BuiltinMetric

KEY = "diagnostics"
"""Where a learner puts its readings in `Update.metrics`."""


class Readings(BuiltinMetric):
    """Named values in one vector, which stays on the device until `compute`."""

    def __init__(self, names: Sequence[str], values: Any) -> None:
        self._names = names
        self._values = values

    def merge(self, other: Self) -> Self:
        return other

    def compute(self) -> dict[str, float]:
        values = dict(zip(self._names, frameworks.to_numpy(self._values).tolist(), strict=True))
        # Whether a step had two micro-batches with any weight is known only on the device.
        if math.isnan(values.get(NOISE_SCALE, 0.0)):
            del values[NOISE_SCALE]
        return values
