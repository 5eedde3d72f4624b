"""Keras's metrics as values that merge.

Each micro-batch updates a metric from its reset state. The variables of all Keras's metrics are
sums over the data, so adding them up gives the state that one pass over all of it would leave.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from treadle.core import trees
from treadle.errors import UsageError
from treadle.keras import _compat
from treadle.keras.batches import symbolic
from treadle.keras.model import overrides, to_numpy
from treadle.metrics.aggregation import divert_logs
from treadle.metrics.metric import BuiltinMetric, Metric
from treadle.metrics.reducers import Mean
from treadle.metrics.values import hold, widened

# Keras's metrics are too heavy to send to other processes at every step. Each process has its own,
# which it finds under the same number, because all of them make the same runs in the same order.
_joined: "weakref.WeakValueDictionary[int, ModelMetrics]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class _MetricAddress:
    """Where a metric is found. A process that has had no batch builds it from `outlined`."""

    def __init__(self, number: int, outlined: Any, place: int, key: str | None) -> None:
        self.number, self.outlined, self.place, self.key = number, outlined, place, key


class Totals(BuiltinMetric):
    """The variables of a stateful metric such as AUC."""

    def __init__(self, address: _MetricAddress, sums: Sequence[Any]) -> None:
        self._address, self._sums = address, hold(list(sums))

    def merge(self, other: Self) -> Self:
        if self._address.number != other._address.number:
            return other  # The model was compiled again, and this name is another metric's now.
        pairs = zip(self._sums, other._sums, strict=True)
        return type(self)(self._address, [widened(a) + widened(b) for a, b in pairs])

    @property
    def sums(self) -> list[Any]:
        return [widened(each) for each in self._sums]

    def with_sums(self, sums: Sequence[Any]) -> Self:
        return type(self)(self._address, sums)

    def compute(self) -> Any:
        return _joined[self._address.number].result(self._address, self._sums)


class ModelMetrics:
    """The metrics of a compiled model and of its layers, but for the loss."""

    def __init__(
        self, model: Any, compiled: Callable[[Any], Any], build: Callable[[Any], object]
    ) -> None:
        self._model, self._compiled, self._build_model = model, compiled, build
        self._number: int | None = None
        self.built = False
        self.variables: list[Any] = []
        self.names: set[str] = {"loss"}
        self._results: list[tuple[Any, Callable[[list[Any]], Any]]] = []
        """Each metric, with a function from its variables' values to its result."""
        self._reported: list[tuple[str, Any, _MetricAddress | None]] = []

    def join(self) -> None:
        """Called by all processes together."""
        if self._number is None:
            self._number = next(_numbers)
            _joined[self._number] = self

    def build(self, outlined: Any) -> None:
        """Make the variables of the losses and the metrics, for batches like this one."""
        assert self._number is not None
        self._build_model(outlined[0])
        model, (x, y, sample_weight) = self._model, symbolic(outlined)

        def measure(x: Any, y: Any, outputs: Any, sample_weight: Any) -> None:
            if model.loss is not None or overrides(model, "compute_loss"):
                _compat.compute_loss(model, x, y, outputs, sample_weight, training=False)
            compute_metrics(model, x, y, outputs, sample_weight)

        with divert_logs():
            outputs = _compat.call_symbolically(model, x, training=False)
            _compat.call_symbolically(measure, x, y, outputs, sample_weight)
        for name, metric in self._named():
            if not metric.variables:
                raise _unmergeable(name, "it has no variables")
            self._results.append((metric, self._compiled(functools.partial(_result, metric))))
            for full, key in self._entries(name, metric):
                address = _MetricAddress(self._number, outlined, len(self._results) - 1, key)
                self._reported.append((full, metric, None if _is_mean(metric) else address))
                self.names |= {name, full}
        unique = {id(v): v for metric, _ in self._results for v in metric.variables}
        self.variables = list(unique.values())
        self.built = True

    def _named(self) -> Iterator[tuple[str, Any]]:
        model = self._model
        for metric in model.metrics:
            if metric is _compat.compiled_metrics(model):
                yield from zip(metric.result(), metric.metrics, strict=True)
            elif metric is not _compat.loss_tracker(model):
                yield metric.name, metric

    def _entries(self, name: str, metric: Any) -> list[tuple[str, str | None]]:
        """A metric whose result is a dict reports each entry under its key."""
        result = metric.result() if _is_custom(metric) else None
        return [(key, key) for key in result] if isinstance(result, dict) else [(name, None)]

    def report(self, sums: Sequence[Any]) -> dict[str, Metric]:
        """The metrics whose `variables` have these values."""
        by_id = dict(zip(map(id, self.variables), sums, strict=True))
        report: dict[str, Metric] = {}
        for name, metric, address in self._reported:
            if address is None:
                total, count = by_id[id(metric.total)], by_id[id(metric.count)]
                report[name] = Mean(total / count, count)
            else:
                report[name] = Totals(address, [by_id[id(v)] for v in metric.variables])
        return report

    def show(self, sums: Mapping[str, Sequence[Any]]) -> None:
        """Give the metrics these values, by name, for a callback to read. No pass uses them."""
        tracker = ("loss", _compat.loss_tracker(self._model), None)
        for name, metric, address in (tracker, *self._reported):
            variables = metric.variables if address else (metric.total, metric.count)
            for variable, value in zip(variables, sums.get(name, ()), strict=False):
                if (array := to_numpy(value)).shape == tuple(variable.shape):
                    variable.assign(array.astype(variable.dtype))

    def result(self, address: _MetricAddress, sums: Sequence[Any]) -> Any:
        if not self.built:
            self.build(address.outlined)
        metric, result_of = self._results[address.place]
        pairs = zip(sums, metric.variables, strict=True)
        result = result_of([to_numpy(s).astype(v.dtype) for s, v in pairs])
        return trees.map_leaves(to_numpy, result if address.key is None else result[address.key])

    def check_merging(self, update: Callable[[list[Any] | None], list[Any]]) -> None:
        """Refuse a custom metric whose variables are no sums. `update` adds a batch to them."""
        custom = {name: metric for name, metric, _ in self._reported if _is_custom(metric)}
        if not custom:
            return
        once = update(None)
        rows = zip(self.variables, once, update(once), strict=True)
        pairs = {id(variable): pair for variable, *pair in rows}
        for name, metric in custom.items():
            with keras.StatelessScope():
                metric.reset_state()
                after_reset = [variable.value for variable in metric.variables]
            for variable, reset in zip(metric.variables, after_reset, strict=True):
                first, second = map(to_numpy, pairs[id(variable)])
                doubled = np.allclose(second, 2 * first, rtol=1e-3, atol=0, equal_nan=True)
                if to_numpy(reset).any() or not doubled:
                    raise _unmergeable(name, f"its variable {variable.name!r} is no sum from zero")


def _result(metric: Any, sums: list[Any]) -> Any:
    with keras.StatelessScope(list(zip(metric.variables, sums, strict=True))):
        return _read(metric.result())


def compute_metrics(model: Any, *arguments: Any) -> Any:
    """The model's `compute_metrics`, on this process alone.

    On PyTorch, Keras would add the results over all processes, and wait for those that are idle.
    """
    vars(model)["get_metrics_result"] = functools.partial(_compat.local_metrics_result, model)
    try:
        return _read(model.compute_metrics(*arguments))
    finally:
        del vars(model)["get_metrics_result"]


def _read(result: Any) -> Any:
    """`result` with each variable in it replaced by its present value."""
    return trees.map_leaves(lambda x: x.value if isinstance(x, keras.Variable) else x, result)


def _is_mean(metric: Any) -> bool:
    return type(metric).result is keras.metrics.Mean.result


def _is_custom(metric: Any) -> bool:
    return not type(metric).__module__.startswith("keras.")


def _unmergeable(name: str, reason: str) -> UsageError:
    return UsageError(
        f"The metric {name!r} cannot be merged over micro-batches: {reason}. Keep sums in its "
        f"variables, or call treadle.log({name!r}, ...) in compute_metrics with a reducer such "
        "as treadle.Max."
    )
