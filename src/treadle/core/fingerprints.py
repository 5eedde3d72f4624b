"""Telling whether a value has changed: exactly, or beyond rounding."""

import contextlib
import enum
import functools
import hashlib
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from treadle.core import frameworks
from treadle.core.inspector import checksum, inspector_of
from treadle.core.walk import CONTAINERS, SCALARS, attributes, defines

_PLAIN = (type(None), bool, float, str)
_MOST_ITEMS = 2048
_MOST_DEPTH = 24
_MOST_LEAVES = 16
_MOST_ELEMENTS = 1 << 16
_MOST_BYTES = 1 << 30  # Of a larger array, which may lie on a disk, blocks are left out.
_ROUNDING = 1e-2  # bfloat16's, or one level of a decoded image.

READS = 16
"""So many coin flips are too many to come out alike twice."""

Sketch = dict[str, Any]
"""By each leaf's path, a text that must be equal or numbers that must be close."""


def fingerprint(value: Any, *, whole: bool = False) -> Hashable:
    """Equal for equal scalars and arrays, and containers of them. Other objects must be the same.

    With `whole` it is the same in every process. Without, it is bounded: of a long container that
    holds other containers, only the length and the ends count.
    """
    if type(value) in _PLAIN:
        return repr(value)
    if type(value) is int:
        return hex(value)  # Unlike `repr`, it takes any size.
    met: set[int] = set()
    left = math.inf if whole else _MOST_ITEMS

    def mark(value: Any, depth: int) -> Hashable:
        nonlocal left
        kind = type(value)
        if issubclass(kind, SCALARS):
            return hex(value) if kind is int else repr(value)
        if not issubclass(kind, CONTAINERS):
            return _of_leaf(value)
        if not depth or left < 0 or (id(value) in met and not issubclass(kind, tuple)):
            return len(value)
        if issubclass(kind, set | frozenset):
            return tuple(sorted(map(repr, value))) if len(value) < left else len(value)
        met.add(id(value))
        keys = [*dict.keys(value)] if issubclass(kind, dict) else []
        items = [*dict.values(value)] if issubclass(kind, dict) else [*value]
        left -= min(len(items), 128)
        flat = None
        if len(items) > 128 and not whole:
            with contextlib.suppress(TypeError):
                flat = hash(tuple(items))
            keys, items = keys[-64:], items[:64] + items[-64:]
        return (len(value), flat, *map(repr, keys), *(mark(item, depth - 1) for item in items))

    return mark(value, _MOST_DEPTH)


def _of_leaf(value: Any) -> Hashable:
    kind = type(value)
    if kind in weakref.ProxyTypes:
        return id(value)
    if issubclass(kind, np.ndarray):
        return id(value) if value.dtype.hasobject else checksum(value)
    if inspector := inspector_of(value):
        return inspector.fingerprint(value)
    storable = any(each.take_apart(value) for each in frameworks.loaded())
    return repr(value) if storable or issubclass(kind, enum.Enum) else id(value)


def digest(value: Any, *, folders: bool = False) -> str:
    """Of all the numbers and texts in arrays, tables, containers and Keras's layers.

    It is the same at every launch, and needs little memory. Other objects do not count, nor
    does the folder in a path, unless `folders` are asked for.
    """
    total = hashlib.sha256()

    def add(value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, SCALARS):
            shown = PurePath(value).name if not folders and _is_path(value) else value
            total.update(f"{shown!a},".encode())
        elif not depth:
            return
        elif issubclass(kind, np.ndarray):
            rows = np.atleast_1d(value)
            step = max(_MOST_ELEMENTS * len(rows) // max(rows.size, 1), 1)
            for start in range(0, len(rows), step * -(-rows.nbytes // _MOST_BYTES) or 1):
                block = rows[start : start + step]
                add(block.tolist() if rows.dtype.kind in "OUT" else checksum(block), depth - 1)
        elif (framework := frameworks.owner(value)) is not None:
            with contextlib.suppress(TypeError, RuntimeError, ValueError):  # Sparse or sharded.
                add(framework.to_numpy(value), depth)
        elif kind is list and set(map(type, value)) <= {int, float}:
            for start in range(0, len(value), _MOST_ELEMENTS):
                total.update(repr(value[start : start + _MOST_ELEMENTS]).encode())
        elif kind in (dict, list, tuple):
            for item in value.values() if kind is dict else value:
                add(item, depth - 1)
        elif defines(kind, "iloc") or defines(kind, "get_weights"):
            add(value.to_numpy() if defines(kind, "iloc") else value.get_weights(), depth - 1)

    add(value, _MOST_DEPTH)
    return total.hexdigest()[:16]


def _is_path(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, PurePath)
    return value.startswith("/") or ("/" in value.replace("\\", "/") and " " not in value)


def sketch(value: Any) -> Sketch:
    """A few storable numbers that stand for a sample, whatever its size. Paths are left out."""
    found: Sketch = {}
    # A sample may be anything, and what cannot be read is not compared.
    with contextlib.suppress(Exception):
        found.update(itertools.islice(_sketched(value, "", 4), _MOST_LEAVES))
    return found


def _sketched(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, str | bytes):
        if not _is_path(value):
            yield path, _digest(value if isinstance(value, bytes) else ascii(str(value)).encode())
        return
    if type(value) is int and abs(value) < 1 << 63:  # The same digest as an array's, and quicker.
        yield path, _digest(np.int64(value).tobytes())
        return
    numbers = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
    arrays = frameworks.is_array(value) or defines(type(value), "__array_interface__")
    if numbers or arrays or isinstance(value, int | float):
        yield from _sketched_array(value, path, depth)
    elif depth and not isinstance(value, SCALARS):
        named = value if isinstance(value, Mapping) else attributes(value)
        items = enumerate(value) if isinstance(value, list | tuple) else named.items()
        for key, item in itertools.islice(items, _MOST_LEAVES):
            if isinstance(key, str | int):
                yield from _sketched(item, f"{path}[{key!r}]", depth - 1)


def _sketched_array(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    try:
        flat = frameworks.to_numpy(value).reshape(-1)
    except (TypeError, RuntimeError, ValueError):
        return  # It is sparse, ragged or sharded.
    size, flat = flat.size, flat[:: flat.size // _MOST_ELEMENTS + 1]
    if flat.dtype.kind in "OUS":
        yield from _sketched(tuple(flat[:_MOST_LEAVES].tolist()), path, depth - 1)
    elif flat.dtype.kind == "f" or (flat.dtype == np.uint8 and size > 1):
        values = flat.astype(np.float64)
        values = np.where(np.isfinite(values), values, 0).clip(-1e100, 1e100)
        sums = [float((values * part).sum()) for part in (values, *_directions(len(values)))]
        scale = math.sqrt(len(values) or 1)
        yield path, [size, *(float(f"{x / scale:.7g}") for x in (math.sqrt(sums[0]), *sums[1:]))]
    elif flat.dtype.kind in "biu":
        yield path, _digest(flat.astype(np.int64).tobytes())


@functools.lru_cache(maxsize=16)
def _directions(size: int) -> tuple[Any, Any]:
    """Two fixed ones. Rounding moves a projection by its share of the root mean square."""
    angles = np.square(np.arange(1.0, size + 1))
    return np.cos(angles), np.sin(angles)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def differing(old: Sketch, new: Sketch, rounding: float = _ROUNDING) -> set[str]:
    """The paths, of those in both, whose leaves differ by more than rounding."""
    return {p for p in old.keys() & new.keys() if not _close(old[p], new[p], rounding)}


def _close(old: Any, new: Any, rounding: float) -> bool:
    if isinstance(old, str) or isinstance(new, str) or old[0] != new[0]:
        return bool(old == new)
    limit = rounding * max(old[1], new[1]) + 1e-6
    return all(abs(a - b) <= limit for a, b in zip(old[1:], new[1:], strict=True))


def changed_leaf(
    old: Sequence[Sketch], new: Sequence[Sketch], again: Callable[[], Sequence[Sketch]] | None
) -> str | None:
    """The path of a leaf in which most samples differ, though reading them `again` gives the same.

    Without `again` the data is known to give the same each time, and one sample is enough.
    A leaf that is one text in all samples, such as a job's name, does not count.
    """
    pairs = [*zip(old, new, strict=False)]
    counts = Counter(path for before, now in pairs for path in differing(before, now))
    suspects = {path for path, count in counts.items() if not again or 2 * count > len(pairs)}
    labels = {path for path in suspects if _is_label(path, old) and _is_label(path, new)}
    suspects -= labels if any(len(each) > len(labels) for each in new) else set()
    reads = 0
    while again and suspects and reads < READS:
        if not (repeated := [*zip(new, again(), strict=False)]):
            return None
        suspects -= {path for first, second in repeated for path in differing(first, second, 1e-5)}
        reads += len(repeated)
    return min(suspects, default=None)


def _is_label(path: str, samples: Sequence[Sketch]) -> bool:
    values = [each.get(path) for each in samples]
    return isinstance(values[0], str) and all(value == values[0] for value in values)
