"""Fetching samples by index from arrays and datasets."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from treadle import frameworks
from treadle.core.generators import in_use
from treadle.data.collate import collate as default_collate
from treadle.data.order import Indices
from treadle.errors import UsageError

Collate = Callable[[Any], Any]


class Samples:
    """Indexed data, and the way to make a batch of it.

    With `batched`, each item is already a batch.
    """

    def __init__(self, data: Any, collate: Collate | None, *, batched: bool = False) -> None:
        for framework in frameworks.loaded():
            data = framework.columns(data) or data
        self._columnar = _is_columnar(data) and not (batched and isinstance(data, tuple))
        self._data = _map_columns(_as_column, data) if self._columnar else data
        self._collate = collate
        self.batched = batched
        self._length = _column_length(self._data) if self._columnar else _length(data)
        if not self._length:
            raise UsageError("The data is empty. Pass at least one sample.")
        # `random_split` gives other samples at each launch, and on each process, unless seeded.
        subset = type(data).__name__ == "Subset" and hasattr(data, "indices")
        self.split = digest(frameworks.to_numpy(data.indices).astype(np.int64)) if subset else None
        self.runs_user_code = collate is not None or not (self._columnar and _is_inert(self._data))
        self.collates = collate is not None
        self.is_plain = not self.runs_user_code or (type(data) is list and collate is None)
        """Whether taking an item runs no code of the script's."""
        self._searched_by: object = None

    def unsearched(self) -> tuple[Any, object] | None:
        """Once for each run, the objects in which a first load may have made a generator."""
        if self._searched_by is in_use.get():
            return None
        self._searched_by = in_use.get()
        return (self._data, self._collate), self

    @functools.cached_property
    def _gather(self) -> Callable[[Indices], Any]:
        return _gatherer(self._data)

    def __len__(self) -> int:
        return self._length

    def batch(self, indices: Indices) -> Any:
        if self.batched:
            item = self.item(int(indices[0]))
            return item if self._collate is None else self._collate(item)
        if self._columnar and self._collate is None:
            return self._gather(indices)
        if not self._columnar and callable(many := getattr(self._data, "__getitems__", None)):
            items = many(indices.tolist())
        else:
            items = [self.item(index) for index in indices.tolist()]
        return (self._collate or default_collate)(items)

    def item(self, index: int) -> Any:
        if self._columnar:
            return _map_columns(lambda column: column[index], self._data)
        return self._data[index]


def _is_columnar(data: Any) -> bool:
    if isinstance(data, tuple):
        return bool(data) and all(_is_column(column) or _is_columnar(column) for column in data)
    if isinstance(data, Mapping):
        return all(_is_column(column) or _is_columnar(column) for column in data.values())
    return frameworks.is_array(data) or hasattr(data, "iloc")


def _is_inert(data: Any) -> bool:
    """Whether indexing every column runs no code of the user's. A dataset may be a column."""
    if isinstance(data, tuple | Mapping):
        return all(map(_is_inert, data.values() if isinstance(data, Mapping) else data))
    return frameworks.is_array(data) or type(data) in (list, range)


def _is_column(value: Any) -> bool:
    sized = is_indexed(value) and hasattr(value, "__len__")
    return sized and not isinstance(value, str | bytes | tuple | Mapping)


def _as_column(column: Any) -> Any:
    # pandas indexes by label, and a data frame by column.
    return column.to_numpy() if hasattr(column, "iloc") else column


def _map_columns(fn: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, tuple):
        parts = [_map_columns(fn, column) for column in data]
        return type(data)(*parts) if hasattr(data, "_fields") else tuple(parts)
    if isinstance(data, Mapping):
        return {name: _map_columns(fn, column) for name, column in data.items()}
    return fn(data)


def _gatherer(data: Any) -> Callable[[Indices], Any]:
    """A function that takes rows of every column. How is decided here, and not at every step."""
    if isinstance(data, Mapping):
        named = {name: _gatherer(column) for name, column in data.items()}
        return lambda indices: {name: gather(indices) for name, gather in named.items()}
    if isinstance(data, tuple):
        parts, make = [_gatherer(column) for column in data], getattr(data, "_make", tuple)
        return lambda indices: make([gather(indices) for gather in parts])
    if framework := frameworks.owner(data):
        return functools.partial(framework.take, data)
    # `take` is faster than indexing, but first copies all of an array in any other layout.
    if type(data) is np.ndarray and data.flags.c_contiguous and data.flags.aligned:
        return functools.partial(data.take, axis=0)
    if isinstance(data, np.ndarray):
        return lambda indices: np.asarray(data[indices])
    return lambda indices: default_collate([data[index] for index in indices.tolist()])


def _column_length(data: Any) -> int:
    lengths: list[int] = []
    _map_columns(
        lambda column: lengths.append(len(column) if getattr(column, "ndim", 1) else 0), data
    )
    if len(set(lengths)) > 1:
        raise UsageError(
            f"The arrays have different lengths: {lengths}. Each needs one row per sample."
        )
    return lengths[0] if lengths else 0


def _length(data: Any) -> int:
    if isinstance(data, tuple) and data and all(isinstance(part, tuple) for part in data):
        raise UsageError(
            "The data is a tuple of tuples, which could be samples or columns. Pass list(data) "
            "for samples, or tuple(map(list, data)) for columns."
        )
    if isinstance(data, Mapping) and any(isinstance(key, str) for key in data):
        raise UsageError(
            f"The data is a mapping whose values are not arrays, with the keys {list(data)}. "
            "If these are splits, pass one of them, as in data['train']."
        )
    if isinstance(data, str | bytes) or not (is_indexed(data) and hasattr(data, "__len__")):
        raise UsageError(
            f"The data is a {type(data).__name__}. It needs len() and indexing, as a list or a "
            "dataset has, or must be a tuple or dict of arrays. For an iterable use treadle.Stream."
        )
    return len(data)


def checked_collate(collate: Any) -> Collate | None:
    if collate is None or callable(collate):
        return cast(Collate | None, collate)
    raise UsageError(f"collate must be a function of a list of samples, not {collate!r}.")


def digest(array: NDArray[Any]) -> str:
    """A short checksum, to tell whether a large setting has changed."""
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:12]


def is_indexed(data: Any) -> bool:
    return hasattr(data, "__getitem__")
