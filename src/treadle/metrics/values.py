"""Moving a metric's value off the gradient graph and, later, off the device."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.core import frameworks, trees
from treadle.errors import UsageError, choices

NUMBER = (float, int)

ScalarSlot = tuple[Any, str]
"""An object, and the name of its attribute that may hold a scalar on a device."""


class MetricValues(dict[str, Any]):
    """Metrics by name. A misspelt name gets an error that lists the right ones."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"No metric is called {name!r}. {choices(name, self)}")


def hold(value: Any) -> Any:
    """A copy that later steps cannot change and that keeps no graph alive. Never waits."""
    if value is None or type(value) in NUMBER:
        return value
    framework = frameworks.owner(value)
    return framework.hold(value) if framework else trees.map_leaves(_hold_leaf, value)


def _hold_leaf(leaf: Any) -> Any:
    if framework := frameworks.owner(leaf):
        return framework.hold(leaf)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def to_host(value: Any) -> Any:
    """`value` with its arrays in host memory, each still of its own type."""

    def move(leaf: Any) -> Any:
        framework = frameworks.owner(leaf)
        return framework.to_host(leaf) if framework else leaf

    return trees.map_leaves(move, value)


def read_together(places: Iterable[ScalarSlot]) -> None:
    """Replace scalars on a device by their numbers, with one wait in place of one each."""
    found: dict[frameworks.Framework, list[tuple[Any, str, Any]]] = {}
    for holder, name in places:
        value = getattr(holder, name)
        if type(value) not in NUMBER and (framework := frameworks.owner(value)) and not value.ndim:
            found.setdefault(framework, []).append((holder, name, value))
    for framework, held in found.items():
        read = framework.numbers([value for _, _, value in held])
        for (holder, name, _), number in zip(held, read, strict=True):
            setattr(holder, name, number)


def is_scalar(value: Any) -> bool:
    if type(value) in NUMBER or getattr(value, "ndim", None) == 0:
        return True
    return isinstance(value, numbers.Real)


def plain(value: Any) -> Any:
    """A Python number for a scalar of any framework. Other values pass through."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def is_boxed(value: Any) -> bool:
    """Whether `value` is an array that holds one number, as `keepdim=True` leaves it."""
    if not frameworks.is_array(value) or math.prod(value.shape) != 1:
        return False
    return not isinstance(value, np.ndarray) or value.dtype.kind in "biuf"


def unboxed(value: Any) -> Any:
    return frameworks.to_numpy(value).item() if is_boxed(value) else plain(value)


def entries(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """`value` under `name`, or all that is in its nested dicts, each under `name/key`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from entries(f"{name}/{key}", item)
    else:
        yield name, value


def scalars(metrics: dict[str, Any]) -> MetricValues:
    """The metrics that are single numbers."""
    return MetricValues({name: v for name, v in metrics.items() if isinstance(v, NUMBER)})


def widened(value: Any) -> NDArray[Any]:
    """An array of 64-bit numbers, so that sums over it lose nothing."""
    array = frameworks.to_numpy(value)
    if array.dtype.kind not in "biuf":
        raise UsageError(
            f"A mean, sum, minimum or maximum needs numbers, and got {value!r}. "
            "Use treadle.Collect(...) or treadle.Last(...) for other values."
        )
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
