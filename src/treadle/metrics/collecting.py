"""The reducers that keep every micro-batch's value."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from treadle.core import frameworks, trees
from treadle.errors import UsageError
from treadle.metrics.metric import BuiltinMetric
from treadle.metrics.reducers import Mean
from treadle.metrics.values import entries, hold, is_boxed, is_scalar, to_host, unboxed


class _Collector(BuiltinMetric):
    """Holds values as nested pairs, so that a merge costs the same however many there are."""

    def __init__(self, value: Any) -> None:
        self._kept: Any = [hold(value)]

    def merge(self, other: Self) -> Self:
        return self._with_values((self._kept, other._kept))

    def _fetched(self) -> Self:
        return self._with_values(self._values())

    def _with_values(self, kept: Any) -> Self:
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


class Collect(_Collector):
    """Every value, concatenated in data order.

    Arrays give one NumPy array, or a list of rows if their other axes differ. Lists and strings
    give a list, and a dict gives a dict of these.
    """

    def compute(self) -> Any:
        return _concatenated(self._values())

    def _numbers(self, name: str, value: Any, samples: int) -> dict[str, float]:
        return {}


class Unreduced(_Collector):
    """An array, a list or a dict that was reported with no reducer.

    It is collected, but for what is one number every time, which is a mean. One micro-batch cannot
    tell: the shape (1,) is also that of the predictions for a last batch of one sample.
    """

    def __init__(self, value: Any) -> None:
        self._kept = [(hold(value), None)]

    def compute(self) -> Any:
        return _concatenated([value for value, _ in self._values()])

    def _weighted(self, weight: Any) -> Self:
        twin = type(self).__new__(type(self))
        twin._kept = [(value, weight if own is None else own) for value, own in self._kept]
        return twin

    def _numbers(self, name: str, value: Any, samples: int) -> dict[str, float]:
        if len(self._values()) == samples:
            return {}
        return {full: mean.compute() for full, mean in self.means(name).items()}

    def means(self, name: str) -> dict[str, Mean]:
        """The mean of each part that is one number every time, by name."""
        means: dict[str, Mean] = {}
        others: set[str] = set()
        for value, weight in self._values():
            for full, item in entries(name, value):
                if full in others or not (is_scalar(item) or is_boxed(item)):
                    others.add(full)
                else:
                    mean = Mean(unboxed(item), weight)._fetched()
                    means[full] = means[full].merge(mean) if full in means else mean
        return {full: mean for full, mean in means.items() if full not in others}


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


class Reduce(_Collector):
    """`fn` of the list of every micro-batch's value, in data order, with arrays on the host."""

    def __init__(self, value: Any, fn: Callable[[list[Any]], Any]) -> None:
        if not callable(fn):
            raise UsageError(f"Write Reduce(value, fn), where fn takes a list. Got fn={fn!r}.")
        super().__init__(value)
        self._fn = fn

    def compute(self) -> Any:
        return self._fn(self._values())
