"""Carrying metrics out of TensorFlow's graphs."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from treadle.errors import UsageError
from treadle.keras.adapter import to_numpy
from treadle.learners import tracing
from treadle.learners.protocol import Loss, Report

_STATEFUL_RANDOM = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")


class Program:
    """Compiles `fn(*arguments, traced)`, which calls `traced` as it would `learner.measure`."""

    def __init__(
        self, fn: Callable[..., Any], samples: int, compiled: Callable[[Any], Any]
    ) -> None:
        self._fn, self._samples = fn, samples
        self._patterns: list[tracing.Pattern] = []
        """One for each graph, which returns its place here."""
        self._run = compiled(self._trace)

    def __call__(self, *arguments: Any) -> tuple[Any, Report]:
        result, tensors, place = self._run(*arguments)
        pattern = self._patterns[int(place)]
        report = pattern.filled([to_numpy(tensor) for tensor in tensors])
        pattern.announce([report])
        return result, report

    def _trace(self, *arguments: Any) -> tuple[Any, list[Any], int]:
        tensors: list[Any] = []
        compiled = not tf.executing_eagerly()
        if not compiled:
            self._patterns.clear()

        def traced(call: Callable[[], Any]) -> Loss | None:
            loss, pattern, tensors[:] = tracing.traced(
                call, self._samples, tf.is_tensor, compiled=compiled
            )
            self._patterns.append(pattern)
            return loss

        result = self._fn(*arguments, traced)
        _check_seeded()
        return result, tensors, len(self._patterns) - 1


def _check_seeded() -> None:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    for operation in graph.get_operations() if graph else ():
        if operation.type.startswith(_STATEFUL_RANDOM):
            raise UsageError(
                f"tf.random is not supported inside a model, and {operation.name} uses it: its "
                "numbers could not be drawn again after a resume. Use keras.random, with "
                "seed= a keras.random.SeedGenerator that is an attribute of the layer."
            )
