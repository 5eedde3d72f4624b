"""Carrying metrics out of a TensorFlow graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from treadle import trees
from treadle.errors import UsageError
from treadle.keras.adapter import to_numpy
from treadle.learner import Loss, MicroBatch, Report, measure
from treadle.metrics.aggregation import diverted, pass_on
from treadle.metrics.metric import Metric
from treadle.seeds import Seeds

_STATEFUL_RANDOM = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")


class _Slot:
    def __init__(self, place: int) -> None:
        self.place = place


class Program:
    """Compiles `fn(batch, seeds, traced)`, which calls `traced` as it would `learner.measure`.

    Python runs only while tracing, so the report is kept as a pattern that each call fills in.
    """

    def __init__(
        self, fn: Callable[..., Any], samples: int, compiled: Callable[[Any], Any]
    ) -> None:
        self._fn, self._samples = fn, samples
        self._run = compiled(self._trace)
        self._pattern: Report = []
        self._logged: list[int] = []

    def __call__(self, batch: Any, seeds: Any) -> tuple[Any, Report]:
        result, tensors = self._run(batch, seeds)
        arrays = [to_numpy(tensor) for tensor in tensors]

        def fill(leaf: Any) -> Any:
            return arrays[leaf.place] if type(leaf) is _Slot else leaf

        report = [(name, _mapped(fill, metric)) for name, metric in self._pattern]
        pass_on([report[place] for place in self._logged])
        return result, report

    def _trace(self, batch: Any, seeds: Any) -> tuple[Any, list[Any]]:
        tensors: list[Any] = []

        def take(leaf: Any) -> Any:
            if not tf.is_tensor(leaf):
                return leaf
            tensors.append(leaf)
            return _Slot(len(tensors) - 1)

        def traced(call: Callable[[], Any]) -> Loss | None:
            # What is drawn from Python's generator is compiled in, so it must not depend on the
            # step at which a launch happens to compile.
            with diverted() as logged:
                loss, report = measure(call, MicroBatch(None, self._samples, 0, 0), Seeds(0))
            heard = {id(metric) for _, metric in logged}
            self._logged = [place for place, (_, m) in enumerate(report) if id(m) in heard]
            self._pattern = [(name, _mapped(take, metric)) for name, metric in report]
            return loss

        result = self._fn(batch, seeds, traced)
        _check_seeded()
        return result, tensors


def _check_seeded() -> None:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    for operation in graph.get_operations() if graph else ():
        if operation.type.startswith(_STATEFUL_RANDOM):
            raise UsageError(
                f"tf.random is not supported inside a model, and {operation.name} uses it: its "
                "numbers could not be drawn again after a resume. Use keras.random, with "
                "seed= a keras.random.SeedGenerator that is an attribute of the layer."
            )


def _mapped(fn: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `fn` applied to its leaves, those in the attributes of metrics too."""
    if isinstance(value, Metric):
        return value._converted(lambda attribute: _mapped(fn, attribute))
    return trees.map_leaves(
        lambda leaf: _mapped(fn, leaf) if isinstance(leaf, Metric) else fn(leaf), value, Metric
    )
