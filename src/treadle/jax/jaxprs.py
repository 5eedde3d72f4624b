"""Tracing a user's function without effect, and reading the program that it makes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from treadle.learners import tracing
from treadle.metrics.aggregation import LogCapture, log_again

_ARITHMETIC = {
    "abs", "add", "clamp", "div", "dot_general", "dynamic_update_slice", "exp", "max", "min",
    "mul", "neg", "round", "scatter", "scatter-add", "sign", "sub", "tanh",
}  # fmt: skip


@dataclass(frozen=True)
class Trace:
    """A function's program. Its outputs are the arrays in what it returned and what it logged."""

    jaxpr: ClosedJaxpr
    pattern: Any

    def result(self, outputs: Sequence[Any]) -> Any:
        """What the function returned, with these outputs in it. What it logged is logged now."""
        result, logged = tracing.filled(self.pattern, outputs)
        log_again(logged)
        return result


def trace(fn: Callable[..., Any], *arguments: Any) -> Trace:
    patterns = []

    def arrays(*given: Any) -> list[Any]:
        with LogCapture() as capture:
            result = fn(*given)
        pattern, leaves = tracing.with_gaps([result, capture.logged], _is_array)
        patterns.append(pattern)
        return leaves

    return Trace(jax.make_jaxpr(arrays)(*arguments), patterns[0])


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array)


def inner(equation: Any) -> Iterator[Jaxpr]:
    """The programs in an equation, such as a scan's body."""
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else [value]:
            if isinstance(each, ClosedJaxpr | Jaxpr):
                yield each if isinstance(each, Jaxpr) else each.jaxpr


def is_computed(jaxpr: Jaxpr, variable: Any) -> bool:
    """Whether it is certain that a value is not just one of the inputs, handed on."""
    return _origin(jaxpr, variable) is None


def _origin(jaxpr: Jaxpr, variable: Any) -> Any:
    makers = {made: equation for equation in jaxpr.eqns for made in equation.outvars}
    while not isinstance(variable, Literal):
        if (equation := makers.get(variable)) is None:
            return variable
        if equation.primitive.name in _ARITHMETIC or not equation.invars:
            return None
        bodies = [b for b in inner(equation) if len(b.outvars) == len(equation.outvars)]
        if not bodies:
            paired = len(equation.invars) == len(equation.outvars)
            selects = equation.primitive.name == "select_n"
            variable = equation.invars[equation.outvars.index(variable) if paired else -selects]
            continue
        body = bodies[-1]
        if (source := _origin(body, body.outvars[equation.outvars.index(variable)])) is None:
            return None
        if source not in body.invars:
            return variable
        variable = equation.invars[body.invars.index(source) - len(body.invars)]
    return None
