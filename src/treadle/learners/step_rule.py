"""The rule for a step, which every back end follows.

1. Each micro-batch's gradient is multiplied by its weight, and the products are added. So that the
   sum stays near the size of a mean, the weights are first divided by the step's samples.
2. The sum is divided by the total weight, and its norm is taken.
3. The step is skipped if it has no weight or the norm is not finite. Otherwise the gradient is
   clipped and applied.

`xp` is an array namespace such as `jax.numpy`, and functions that take one can be traced. The order
of the additions decides a run's bits, and so is left to each back end.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import UsageError
from treadle.metrics.metric import Metric
from treadle.metrics.reducers import Last, Mean

_WIDE = ("float32", "float64", "complex64", "complex128")


class StepVerdict(enum.IntEnum):
    APPLY = 0
    NO_WEIGHT = 1
    NOT_FINITE = 2
    BAD_WEIGHT = 3


def checked_weight(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise UsageError(f"The loss's weight must be a count, 0 or more, not {weight}.")
    return weight


def widened(xp: Any, array: Any) -> Any:
    """In 32 bits or more. In 16, a small term of a sum would round to nothing."""
    return xp.asarray(array, array.dtype if array.dtype.name in _WIDE else "float32")


def scaled(xp: Any, array: Any, factor: Any) -> Any:
    wide = widened(xp, array)
    return wide * xp.asarray(factor, wide.dtype)


def norm(xp: Any, magnitudes: Sequence[Any], add_up: Callable[[list[Any]], Any] = sum) -> Any:
    """The L2 norm of real arrays taken together."""
    return xp.sqrt(add_up([xp.sum(xp.square(each)) for each in magnitudes]))


def verdict(xp: Any, norm: Any, weight: Any) -> Any:
    """The `StepVerdict` for a gradient of this norm and total weight."""
    found = xp.where(xp.isfinite(norm), StepVerdict.APPLY, StepVerdict.NOT_FINITE)
    found = xp.where(weight == 0, StepVerdict.NO_WEIGHT, found)
    return xp.where(xp.isfinite(weight), found, StepVerdict.BAD_WEIGHT)


def clip_factor(norm: Any, limit: float) -> Any:
    """What clipping multiplies by, if that is below 1. It is `clip_grad_norm_`'s factor."""
    return limit / (norm + 1e-6)


def step_metrics(
    verdict: int, grad_norm: float, lr: float | None = None, clipped: float | None = None
) -> dict[str, Metric]:
    """What a step reports of its update, from numbers on the host. `clipped` is 100 or 0."""
    metrics: dict[str, Metric] = {} if lr is None else {"lr": Last(lr)}
    if verdict != StepVerdict.NO_WEIGHT:
        metrics["grad_norm"] = Mean(grad_norm, 1)
    if clipped is not None and verdict == StepVerdict.APPLY:
        metrics["clipped"] = Mean(clipped, 1)
    return metrics
