"""Telling whether a value has changed: exactly, or beyond rounding."""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import frameworks
from treadle.core.inspector import checksum, inspector_of
from treadle.core.walk import CONTAINERS, SCALARS, attributes

_MOST_ITEMS = 1024
_MOST_DEPTH = 24
_MOST_LEAVES = 16
_MOST_ELEMENTS = 1 << 16
_ROUNDING = 1e-2  # bfloat16's, or one level of a decoded image.

READS = 16
"""So many coin flips are too many to come out alike twice."""

Sketch = dict[str, Any]
"""By each leaf's path, a text that must be equal or numbers that must be close."""


def fingerprint(value: Any, depth: int = _MOST_DEPTH, *, whole: bool = False) -> Hashable:
    """Equal for equal scalars and arrays, and containers of them. Other objects must be the same.

    Unless `whole`, only the length and the first and last items of a long container count.
    """
    if isinstance(value, SCALARS):
        return repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return checksum(value)
    if inspector := inspector_of(value):
        return inspector.fingerprint(value)
    if not isinstance(value, CONTAINERS):
        storable = any(each.take_apart(value) for each in frameworks.loaded())
        return repr(value) if storable else id(value)
    if not depth:
        return len(value)
    long = len(value) > _MOST_ITEMS and not whole
    if isinstance(value, set | frozenset):
        return len(value) if long else frozenset(value)
    items: Any = dict.items(value) if isinstance(value, dict) else value
    if long:
        items = [item for end in (items, reversed(items)) for item in itertools.islice(end, 64)]
    return len(value), *(fingerprint(item, depth - 1, whole=whole) for item in items)


def sketch(value: Any) -> Sketch:
    """A few storable numbers that stand for a sample, whatever its size. Paths are left out."""
    return dict(itertools.islice(_sketched(value, "", 4), _MOST_LEAVES))


def _sketched(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, str | bytes):
        is_path = isinstance(value, str) and "/" in value.replace("\\", "/") and " " not in value
        if not (is_path or (isinstance(value, str) and value.startswith("/"))):
            yield path, _digest(value if isinstance(value, bytes) else ascii(str(value)).encode())
        return
    numbers = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
    arrays = frameworks.is_array(value) or hasattr(value, "__array_interface__")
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
        values = np.nan_to_num(flat.astype(np.float64), posinf=0, neginf=0).clip(-1e100, 1e100)
        # Two fixed directions. Rounding moves a projection by its share of the root mean square.
        angles = np.square(np.arange(1.0, len(values) + 1))
        sums = [np.sum(values * part) for part in (values, np.cos(angles), np.sin(angles))]
        scale = math.sqrt(len(values) or 1)
        yield path, [size, *(float(f"{x / scale:.7g}") for x in (math.sqrt(sums[0]), *sums[1:]))]
    elif flat.dtype.kind in "biu":
        yield path, _digest(flat.astype(np.int64).tobytes())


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
