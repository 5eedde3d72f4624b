"""TensorFlow's graphs: calling them cheaply, and carrying metrics out of them."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from treadle import tracing, trees
from treadle.errors import UsageError
from treadle.keras.adapter import to_numpy
from treadle.learner import Loss, Report

_STATEFUL_RANDOM = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")


class Graph:
    """`tf.function(fn)`, for arguments that are tensors or None in dicts and tuples.

    It finds its graph by a plain key. `tf.function`'s own search takes several times as long as
    a small model's step.
    """

    def __init__(self, fn: Callable[..., Any], *, jit_compile: bool | None = None) -> None:
        self._fn, self._jit_compile = fn, jit_compile
        self._graphs: dict[Any, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        tensors: list[Any] = []
        key = key_of(arguments, tensors)
        if key not in self._graphs:
            self._graphs[key] = self._traced(arguments, tensors)
        graph = self._graphs[key]
        return graph._call_flat(tensors, graph.captured_inputs)

    def _traced(self, arguments: Any, tensors: list[Any]) -> Any:
        def flat(*given: Any) -> Any:
            return self._fn(*_put_together(arguments, iter(given)))

        function = tf.function(flat, autograph=False, jit_compile=self._jit_compile)
        return function.get_concrete_function(*[tf.TensorSpec(t.shape, t.dtype) for t in tensors])


def key_of(tree: Any, tensors: list[Any]) -> Any:
    """What a graph depends on. The tensors are added to the list."""
    if isinstance(tree, tuple | list):
        return tuple([key_of(item, tensors) for item in tree])
    if isinstance(tree, dict):
        return "dict", *tree, key_of([*tree.values()], tensors)
    if tree is None:
        return None
    if isinstance(tree, tf.Tensor):
        tensors.append(tree)
        return tree.dtype, tree._shape_tuple()
    # A sparse or ragged tensor.
    parts = tf.nest.flatten(tree, expand_composites=True)
    return tf.type_spec_from_value(tree), key_of(parts, tensors)


def _put_together(tree: Any, tensors: Iterator[Any]) -> Any:
    def replaced(leaf: Any) -> Any:
        return tf.nest.map_structure(lambda _: next(tensors), leaf, expand_composites=True)

    return trees.map_leaves(lambda leaf: None if leaf is None else replaced(leaf), tree)


class Program:
    """Compiles `fn(batch, seeds, traced)`, which calls `traced` as it would `learner.measure`."""

    def __init__(
        self, fn: Callable[..., Any], samples: int, compiled: Callable[[Any], Any]
    ) -> None:
        self._fn, self._samples = fn, samples
        self._run = compiled(self._trace)

    def __call__(self, batch: Any, seeds: Any) -> tuple[Any, Report]:
        result, tensors = self._run(batch, seeds)
        report = self._pattern.filled([to_numpy(tensor) for tensor in tensors])
        self._pattern.announce([report])
        return result, report

    def _trace(self, batch: Any, seeds: Any) -> tuple[Any, list[Any]]:
        tensors: list[Any] = []

        def traced(call: Callable[[], Any]) -> Loss | None:
            loss, self._pattern, tensors[:] = tracing.traced(call, self._samples, tf.is_tensor)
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
