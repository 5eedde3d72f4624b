"""The arrays that a learner carries from step to step."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treadle.core import frameworks
from treadle.diagnostics import Diagnostics, report_readings
from treadle.errors import UsageError, inconsistent_state
from treadle.jax.layout import Arrays, Layout
from treadle.jax.rule import Rule
from treadle.jax.sharding import Placement, copied
from treadle.jax.summing import wide
from treadle.metrics.metric import Metric


class Carried(NamedTuple):
    """All that an update changes. It is given the old arrays' memory for the new ones.

    With `ema`, `average` has that of each parameter, and then that of each part of the state.
    """

    params: Arrays
    state: Arrays
    optimizer: Arrays
    average: Arrays
    diagnostics: Any


class Weights(NamedTuple):
    """What a pass reads."""

    params: Arrays
    state: Arrays


class Memory:
    """`name(kind, path)` is the name of a leaf of the "params" or the "state"."""

    def __init__(
        self,
        params: Any,
        state: Any,
        rule: Rule,
        ema: float | None,
        diagnostics: Diagnostics | None,
        name: Callable[[str, str], str],
    ) -> None:
        self.rule, self.ema, self.diagnostics = rule, ema, diagnostics
        self.params = Layout("params", params, lambda path: name("params", path))
        self.state = Layout("The state", state, lambda path: name("state", path))
        _check_params(self.params, self.state, params)
        weights = Weights(self.params.arrays(params), self.state.arrays(state))
        self._evaluated = jax.jit(self._trace_evaluated)
        self.start(weights, Placement(weights.params, exact=False))

    def start(self, weights: Weights, placement: Placement) -> None:
        """Begin with copies of these weights, and all else fresh."""
        self.placement = placement
        params = placement.adopt(weights.params)
        first = self.rule.init(self.params.tree(params))
        self.optimizer = Layout("The optimizer's state", first)
        self.frozen = self.rule.frozen(first, self.params.tree(params))
        self._apart = self.rule.evaluates_apart(first)
        if self._apart:  # What it cannot do is refused now, and not at the first save.
            self._evaluated.trace(params, self.optimizer.arrays(first))
        state = placement.adopt(weights.state)
        self.carried = Carried(
            params,
            state,
            placement.adopt(self.optimizer.arrays(first)),
            self.first_average([*params, *state]),
            self.first_diagnostics(params, None),
        )

    def check_whole(self) -> None:
        if self.carried.params[0].is_deleted():
            raise inconsistent_state(
                "a step failed after it had given up the old parameters' memory"
            )

    def move(self, placement: Placement) -> None:
        self.carried, self.placement = placement.adopt(self.carried), placement

    def first_diagnostics(self, params: Arrays, stored: Any) -> Any:
        if self.diagnostics is None:
            return None
        named, stored = self.params.named(params), frameworks.read_whole(stored)
        return self.placement.adopt(self.diagnostics.init(named, stored, accumulating=True))

    def diagnosed(self, readings: Any) -> Mapping[str, Metric]:
        assert self.diagnostics is not None
        return report_readings(self.diagnostics, self.carried.diagnostics, readings)

    def first_average(self, arrays: Arrays) -> Arrays:
        if self.ema is None:
            return []
        # In 16 bits, a small step towards the weight would round to nothing.
        return [copied(wide(a) if jnp.issubdtype(a.dtype, jnp.inexact) else a) for a in arrays]

    def training(self) -> Weights:
        return Weights(self.carried.params, self.carried.state)

    def averaged(self) -> Weights:
        """The weights that are validated and exported. Each that also trains is the same array."""
        carried, count = self.carried, len(self.params.names)
        if self.ema is not None:
            pairs = zip(carried.average, self.params.dtypes + self.state.dtypes, strict=True)
            arrays = [average.astype(dtype) for average, dtype in pairs]
        elif self._apart:
            arrays = [*self._evaluated(carried.params, carried.optimizer), *carried.state]
        else:
            return self.training()
        for place in self.frozen:
            arrays[place] = carried.params[place]
        return Weights(arrays[:count], arrays[count:])

    def _trace_evaluated(self, params: Arrays, optimizer: Arrays) -> Arrays:
        return self.evaluation_point(params, self.optimizer.tree(optimizer))

    def evaluation_point(self, params: Arrays, optimizer: Any) -> Arrays:
        """Traced: where the optimizer, in this state, has these parameters evaluated."""
        return self.params.arrays(self.rule.evaluation_point(optimizer, self.params.tree(params)))

    def named(self, weights: Weights) -> dict[str, jax.Array]:
        return self.params.named(weights.params) | self.state.named(weights.state)


def _check_params(params: Layout, state: Layout, given: Any) -> None:
    if not params.names or len(params.names) != len(jax.tree.leaves(given)):
        raise UsageError(
            f"params must be a pytree of arrays only, and this {type(given).__name__} is not. "
            "Split them from the model, as model.init(key, x)['params'] or nnx.split(model) does."
        )
    for name, dtype in zip(params.names, params.dtypes, strict=True):
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise UsageError(
                f"The parameter {name} is of type {dtype}, which has no gradient. Make it a "
                "float, or move it to state=."
            )
        if name in state.names:
            raise UsageError(f"A parameter and a part of the state are both {name!r}. Rename one.")
