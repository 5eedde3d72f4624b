"""Carrying metrics out of a compiled function.

The function runs in Python once, when it is traced. Its report is kept as a pattern, which each
call fills in with that call's arrays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from treadle import trees
from treadle.jax.inputs import Passing
from treadle.learner import Loss, MicroBatch, Report, measure
from treadle.metrics.aggregation import diverted, pass_on
from treadle.metrics.metric import Metric
from treadle.seeds import Seeds


@dataclass(frozen=True, slots=True)
class _Slot:
    place: int


@dataclass(frozen=True, eq=False)
class _Pattern:
    """`logged` are the places in `report` of what `treadle.log` gave."""

    report: Report
    logged: list[int]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A report as a pytree."""

    arrays: list[jax.Array]
    pattern: _Pattern = field(metadata={"static": True})

    def report(self, passing: Sequence[Any]) -> Report:
        """The metrics. Enclosing aggregates now hear of the logged ones."""

        def fill(leaf: Any) -> Any:
            if type(leaf) is _Slot:
                return self.arrays[leaf.place]
            return passing[leaf.place] if type(leaf) is Passing else leaf

        report = [(name, _mapped(fill, metric)) for name, metric in self.pattern.report]
        pass_on([report[place] for place in self.pattern.logged])
        return report


def traced(call: Callable[[], Any], samples: Any) -> tuple[Loss | None, Packed]:
    """`learner.measure`, inside a function that is being traced."""
    # What the function draws from a global generator is compiled in, so it must not depend on the
    # step at which a launch happens to compile.
    with diverted() as logged:
        loss, report = measure(call, MicroBatch(None, samples, 0, 0), Seeds(0))
    arrays: list[jax.Array] = []
    slots: dict[int, _Slot] = {}

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        if id(leaf) not in slots:
            slots[id(leaf)] = _Slot(len(arrays))
            arrays.append(leaf)
        return slots[id(leaf)]

    heard = {id(metric) for _, metric in logged}
    pattern = _Pattern(
        [(name, _mapped(take, metric)) for name, metric in report],
        [place for place, (_, metric) in enumerate(report) if id(metric) in heard],
    )
    return loss, Packed(arrays, pattern)


def _mapped(fn: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `fn` applied to its leaves, those in the attributes of metrics too."""
    if isinstance(value, Metric):
        return value._converted(lambda attribute: _mapped(fn, attribute))
    if value is None or type(value) is _Slot:
        return fn(value)

    def visit(leaf: Any) -> Any:
        return _mapped(fn, leaf) if isinstance(leaf, Metric) else fn(leaf)

    return trees.map_leaves(visit, value, (Metric, _Slot))
