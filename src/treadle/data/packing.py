"""Cutting a row of samples into micro-batches under a token budget."""

import numpy as np
from numpy.typing import NDArray

from treadle.data.order import Indices

_CHUNK = 1 << 16


def pack(room: Indices, multiple_of: int) -> Indices:
    """The sizes of micro-batches that each take as many of the next samples as fit.

    `room` is the size of the largest micro-batch that each sample may be part of, at least 1. A
    size above `multiple_of` is rounded down to a multiple of it.
    """
    # A chunk at a time bounds the memory. `reach` more samples show where its last one ends.
    reach = min(int(room.max()), len(room))
    chunk = max(_CHUNK, reach)
    found, start = [], 0
    while start < len(room):
        fit = _fitting(room[start : start + chunk + reach], chunk)
        size_at = np.where(fit > multiple_of, fit - fit % multiple_of, fit).tolist()
        sizes, at = [], 0
        while at < len(size_at):
            sizes.append(size_at[at])
            at += size_at[at]
        found.append(np.array(sizes, dtype=np.int64))
        start += at
    return np.concatenate(found)


def _fitting(room: Indices, count: int) -> Indices:
    """How many samples fit from each of the first `count` places, by one search for them all."""
    # least[k][i] is the least room among the 2**k samples from i. There is none past the end.
    least: list[NDArray[np.int32]] = [np.append(np.minimum(room, len(room)), 0).astype(np.int32)]
    while least[-1].max() >= 2 * (width := 1 << (len(least) - 1)):
        wider = np.zeros_like(least[-1])
        np.minimum(least[-1][:-width], least[-1][width:], out=wider[:-width])
        least.append(wider)
    starts = np.arange(min(count, len(room)))
    sizes, tightest = np.zeros_like(starts), least[0][starts]
    for level in reversed(range(len(least))):
        tighter = np.minimum(tightest, least[level][starts + sizes])
        grows = tighter >= sizes + (1 << level)
        tightest = np.where(grows, tighter, tightest)
        sizes += grows * (1 << level)
    return sizes
