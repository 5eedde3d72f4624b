"""The gradient noise scale of McCandlish et al. (2018): S / |G|².

G is the true gradient, and S the summed variance of one sample's gradient. A mean over w samples
has an expected squared norm of |G|² + S / w. So for K micro-batches with gradients g_i and weights
w_i, which add up to W and have the weighted mean g, these estimates are unbiased:

    S    = (sum(w_i |g_i|²) - W |g|²) / (K - 1)
    |G|² = |g|² - S / W

Their ratio is not, so each is averaged over steps first. Both averages start at zero and have the
same bias, which cancels.
"""

import math
from typing import Any

from treadle.diagnostics.arithmetic import Arithmetic


def start(ops: Arithmetic) -> dict[str, Any]:
    """The averages of S and |G|², and the latest step's noise scale: NaN if it gave none."""
    return {"averages": ops.vector([0.0, 0.0]), "scale": ops.vector([math.nan])}


def moved(
    ops: Arithmetic, state: dict[str, Any], decay: float, square: Any, micro_batches: Any
) -> dict[str, Any]:
    """The state after a step whose gradient has the squared norm `square`."""
    where = ops.xp.where
    squares, weights = map(ops.vector, micro_batches)
    counted, zeros = weights > 0, ops.xp.zeros_like(weights)
    count = ops.total(where(counted, zeros + 1, zeros))
    weight, several = ops.total(weights), count > 1
    spread = ops.total(weights * where(counted, squares - square, zeros))
    variance = spread / where(several, count - 1, count + 1)
    signal = square - variance / where(several, weight, weight + 1)
    usable = several & ops.finite(signal)
    before = state["averages"]
    after = where(usable, decay * before + (1 - decay) * ops.vector([variance, signal]), before)
    scale = ratio(ops, after[:1], after[1:])
    return {"averages": after, "scale": where(usable, scale, scale * math.nan)}


def rested(state: dict[str, Any]) -> dict[str, Any]:
    """The state after a step of one micro-batch."""
    return {**state, "scale": state["scale"] * math.nan}


def ratio(ops: Arithmetic, above: Any, below: Any) -> Any:
    """Of estimates that cannot truly be negative: 0 if `above` is none, else inf if `below` is."""
    where, zeros = ops.xp.where, ops.xp.zeros_like(above)
    quotient = above / where(below <= 0, zeros + 1, below)
    return where(above <= 0, zeros, where(below <= 0, zeros + math.inf, quotient))
