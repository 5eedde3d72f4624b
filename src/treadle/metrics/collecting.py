"""The reducers that keep every micro-batch's value."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from treadle import frameworks, trees
from treadle.errors import UsageError
from treadle.metrics.metric import Builtin
from treadle.metrics.values import hold, is_scalar, to_host


class _Keeper(Builtin):
    """Holds values as nested pairs, so that a merge costs the same however many there are."""

    def __init__(self, value: Any) -> None:
        self._kept: Any = [hold(value)]

    def merge(self, other: Self) -> Self:
        return self._keeping((self._kept, other._kept))

    def _fetched(self) -> Self:
        return self._keeping(self._values())

    def _keeping(self, kept: Any) -> Self:
        twin = copy.copy(self)
        twin._kept = kept
        return twin

    def _values(self) -> list[Any]:
        values, waiting = [], [self._kept]
        while waiting:
            node = waiting.pop()
            if isinstance(node, tuple):
                waiting.extend(reversed(node))
            else:
                values.extend(to_host(node))
        return values


class Collect(_Keeper):
    """Every value, concatenated in data order.

    Arrays give one NumPy array, or a list of rows if their other axes differ. Lists and strings
    give a list, and a dict gives a dict of these.
    """

    def compute(self) -> Any:
        return _concatenated(self._values())


def _concatenated(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _concatenated([value[key] for value in values]) for key in first}
    if all(frameworks.is_array(value) or is_scalar(value) for value in values):
        arrays = [np.atleast_1d(frameworks.to_numpy(value)) for value in values]
        if len({array.shape[1:] for array in arrays}) == 1:
            return np.concatenate(arrays)
        return [row for array in arrays for row in array]
    items = [item for v in values for item in (v if isinstance(v, list | tuple) else [v])]
    return trees.map_leaves(lambda x: frameworks.to_numpy(x) if frameworks.owner(x) else x, items)


class Reduce(_Keeper):
    """`fn` of the list of every micro-batch's value, in data order, with arrays on the host."""

    def __init__(self, value: Any, fn: Callable[[list[Any]], Any]) -> None:
        if not callable(fn):
            raise UsageError(f"Write Reduce(value, fn), where fn takes a list. Got fn={fn!r}.")
        super().__init__(value)
        self._fn = fn

    def compute(self) -> Any:
        return self._fn(self._values())
