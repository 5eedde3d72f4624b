"""Joining samples into a batch."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.core import frameworks, trees
from treadle.errors import UsageError


def collate(samples: Sequence[Any]) -> Any:
    """Stack arrays and numbers, field by field. Anything else, such as strings, stays a list."""
    batch = _joined(samples)
    framework = next(filter(None, map(frameworks.owner, trees.leaves(batch))), None)
    if framework is None:
        return batch

    def alike(leaf: Any) -> Any:
        """Labels beside a framework's arrays become its arrays too."""
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
            return leaf
        content = np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
        return framework.from_raw(frameworks.RawArray(leaf.dtype.name, leaf.shape, content))

    return trees.map_leaves(alike, batch)


def _joined(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if frameworks.is_array(first):
        _check_alike([tuple(np.shape(sample)) for sample in samples], "shapes")
        framework = frameworks.owner(first)
        if len({*map(type, samples)}) > 1 and len({*map(frameworks.owner, samples)}) > 1:
            # Datasets that are joined or mixed may each have their own kind of array.
            return np.stack([_as_numpy(sample) for sample in samples])
        return framework.stack(samples) if framework else np.stack(samples)
    if isinstance(first, Mapping):
        _check_alike([set(sample) for sample in samples], "keys")
        return {key: _joined([sample[key] for sample in samples]) for key in first}
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        fields = ([getattr(each, f.name) for each in samples] for f in dataclasses.fields(first))
        return trees.with_children(first, [*map(_joined, fields)])
    if isinstance(first, numbers.Number | np.bool_) or _is_vector(first):
        return _numbers(samples)
    if isinstance(first, list) and all(isinstance(item, str) for item in first):
        return list(samples)
    if isinstance(first, tuple | list):
        _check_alike([len(sample) for sample in samples], "lengths")
        columns = [_joined(column) for column in zip(*samples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    return list(samples)


def _as_numpy(value: Any) -> Any:
    return frameworks.to_numpy(value if frameworks.is_array(value) else _numbers([value])[0])


def _is_vector(value: Any) -> bool:
    """Whether `value` is a list, or nested lists, of numbers only."""
    return isinstance(value, list) and all(
        isinstance(item, numbers.Number) or _is_vector(item) for item in value
    )


def _numbers(samples: Sequence[Any]) -> Any:
    if isinstance(samples[0], list):
        _check_alike([len(sample) for sample in samples], "lengths")
    array = np.array(samples)
    if array.dtype != np.float64 or isinstance(samples[0], np.generic):
        return array
    # A Python float has no width of its own, and models are float32 unless told otherwise.
    chosen = (framework.python_floats(array) for framework in frameworks.loaded())
    return next((each for each in chosen if each is not None), array.astype(np.float32))


def _check_alike(properties: list[Any], what: str) -> None:
    for other in properties:
        if other != properties[0]:
            raise UsageError(
                f"Samples with the {what} {properties[0]} and {other} cannot be stacked. "
                "Pass collate=, a function that pads a list of samples into a batch. For "
                "sequences of tokens, write collate=functools.partial(treadle.text.pad, value=0)."
            )
