"""A function's values for a batch, as the columns of a table."""

import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from treadle.core import frameworks
from treadle.core.walk import defines
from treadle.errors import UsageError, counted

INDEX = "index"


def as_table(result: Any, samples: int) -> pa.Table:
    if not isinstance(result, Mapping) or not result:
        found = "an empty one" if isinstance(result, Mapping) else f"a {type(result).__name__}"
        raise UsageError(
            f"fn must return a dict of per-sample values, as {{'label': labels}}, not {found}."
        )
    if INDEX in result or not all(isinstance(name, str) for name in result):
        raise UsageError(
            f"fn gave the names {[*result]}. They must be strings other than {INDEX!r}, which is "
            "the column of each sample's place. Choose another name."
        )
    return pa.table({name: _column(name, value, samples) for name, value in result.items()})


def _column(name: str, value: Any, samples: int) -> pa.Array:
    if defines(type(value), "iloc", "tolist") and value.hasnans:  # They may be NaN, NA or NaT.
        value = [None if gap else item for item, gap in zip(value, value.isna(), strict=True)]
    # NumPy's own are left alone, since a masked one would lose its mask.
    if hasattr(value, "__array__") and not isinstance(value, np.ndarray):
        value = frameworks.to_numpy(value)
    has_rows = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
    if not has_rows or len(value) != samples:
        found = counted(len(value), "value") if has_rows else f"one {type(value).__name__}"
        raise UsageError(
            f"fn gave {found} as {name!r} for a batch of {counted(samples, 'sample')}. Give an "
            "array or a list with an entry for each sample."
        )
    try:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufM" and value.size:
            # A copy, since `fn` or the loader may fill the same memory again.
            column = pa.array(value.flatten())
            for width in reversed(value.shape[1:]):
                # Not of a fixed size, since each batch may be padded to its own width.
                starts = np.arange(0, len(column) + 1, width, dtype=np.int32)
                column = pa.ListArray.from_arrays(starts, column)
            return column
        return pa.array([_plain(item) for item in value])
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise UsageError(
            f"Parquet cannot hold what fn gave as {name!r}: {error}. Give numbers, strings or "
            "arrays, of one kind in a column."
        ) from None


def _plain(value: Any) -> Any:
    if frameworks.is_array(value):
        array = frameworks.to_numpy(value)
        if array.ndim == 1 and array.dtype.kind in "biuf":
            return array.copy()
        return [*map(_plain, array)] if array.ndim else array[()]
    if isinstance(value, Mapping):
        # Parquet has no type for a dict without keys.
        return {key: _plain(item) for key, item in value.items()} or None
    if isinstance(value, PurePath):
        return str(value)
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value


def unified(schema: pa.Schema | None, other: pa.Schema) -> pa.Schema:
    """One for both. A column may begin with whole numbers, or with None alone."""
    if schema is None or schema == other:
        return other
    if set(schema.names) != set(other.names):
        raise UsageError(
            f"fn gave {other.names[1:]} for one batch, and {schema.names[1:]} for earlier ones. "
            "Give the same names for all, with None for a value that is missing."
        )
    try:
        return pa.unify_schemas([schema, other], promote_options="permissive")
    except pa.ArrowException as error:
        raise UsageError(
            f"fn gave values of another kind than for earlier batches: {error}. Keep to one kind "
            "in a column."
        ) from None


def is_close(old: Any, new: Any) -> bool:
    """Whether rows, as Python's values, are equal but for rounding."""
    if isinstance(old, dict) and isinstance(new, dict):
        # A stored dict has None for the keys that only other rows have.
        return all(is_close(old.get(key), new.get(key)) for key in old | new)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(is_close, old, new))
    if isinstance(old, float) and isinstance(new, int | float):
        both_nan = math.isnan(old) and math.isnan(new)
        return both_nan or math.isclose(old, new, rel_tol=1e-4, abs_tol=1e-5)
    return bool(old == new)
