"""Reading a region of an array that is stored whole, or in parts in several files."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.core.frameworks import RawArray

ArrayShard = tuple[Sequence[int], RawArray]
"""Where a part begins in the whole array, and its bytes."""


def region(
    parts: Sequence[ArrayShard], offset: Sequence[int], shape: Sequence[int], dtype: str
) -> RawArray:
    """The box of `shape` that begins at `offset`. Only the bytes inside it are read."""
    if not all(shape):
        return RawArray(dtype, tuple(shape), np.zeros(0, np.uint8))
    # The bytes of an element are one more axis, so no dtype needs to be known.
    grids = [(start, raw.bytes.reshape(*raw.shape, -1)) for start, raw in parts]
    box = np.zeros((*shape, grids[0][1].shape[-1]), np.uint8)
    for start, grid in grids:
        low = np.maximum(start, offset)
        high = np.minimum(np.add(start, grid.shape[:-1]), np.add(offset, shape))
        if (low < high).all():
            box[_slices(low - offset, high - offset)] = grid[_slices(low - start, high - start)]
    return RawArray(dtype, tuple(shape), box.reshape(-1))


def _slices(low: Any, high: Any) -> Any:
    return tuple(slice(int(a), int(b)) for a, b in zip(low, high, strict=True))
