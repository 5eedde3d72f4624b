"""The samples' lengths, and the micro-batches that a token budget makes of them."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.core import frameworks
from treadle.data import order
from treadle.data.order import Indices
from treadle.data.samples import digest
from treadle.errors import UsageError, counted

_CHUNK = 1 << 16


@dataclass(frozen=True)
class TokenBudget:
    """What one micro-batch may hold."""

    max_tokens: int
    max_samples: int | None
    multiple_of: int
    max_length: int | None
    skip_long: bool

    @property
    def longest(self) -> int:
        return min(self.max_tokens, self.max_length or self.max_tokens)

    @property
    def limit(self) -> str:
        """The setting that bounds a sample's length, as the user wrote it."""
        name = "max_length" if self.longest == self.max_length else "max_tokens"
        return f"{name}={self.longest}"

    def sizes(self, lengths: Indices) -> Indices:
        """The sizes of the micro-batches of samples in this order. One too long is alone."""
        room = np.maximum(lengths, 1)
        np.floor_divide(self.max_tokens, room, out=room)
        np.minimum(room, self.max_samples or self.max_tokens, out=room)
        room[lengths > self.longest] = 1
        return pack(room, self.multiple_of)


class Lengths:
    """Checked lengths. The micro-batches' sizes are the same in each epoch, so they are kept."""

    def __init__(self, given: Any, budget: TokenBudget) -> None:
        self._values = checked_lengths(given)
        self._budget = budget
        self._fits = self._values <= budget.longest
        self.too_long = len(self) - int(self._fits.sum())
        if self.too_long and not budget.skip_long:
            index = int(self._fits.argmin())
            raise UsageError(
                f"Sample {index} has length {self._values[index]}, over {budget.limit} "
                f"({counted(self.too_long, 'sample')} in all). Raise the limit, truncate the "
                "samples, or pass skip_long=True to train without them."
            )

    def __len__(self) -> int:
        return len(self._values)

    @functools.cached_property
    def digest(self) -> str:
        return digest(self._values)

    @functools.cached_property
    def sizes_of_all(self) -> Indices:
        """For every sample in data order, those too long included."""
        return self._budget.sizes(self._values)

    @functools.cached_property
    def sizes_in_order(self) -> Indices:
        return self._budget.sizes(self._values[self._fits]) if self.too_long else self.sizes_of_all

    @functools.cached_property
    def sizes_by_length(self) -> Indices:
        return self._budget.sizes(np.sort(self._values)[: len(self) - self.too_long])

    def in_order(self) -> Indices:
        """The samples that fit."""
        return np.flatnonzero(self._fits)

    def by_length(self, key: int) -> Indices:
        """The samples that fit, shortest first, with ties in an order computed from `key`."""
        # NumPy's stable sort takes linear time on integers of up to 16 bits.
        narrow = self._values.astype(np.min_scalar_type(self._values.max()))
        samples = np.argsort(narrow, kind="stable")[: len(self) - self.too_long]
        # Each length is sorted by itself, which stays within the processor's cache.
        for ties in np.split(samples, np.flatnonzero(np.diff(narrow[samples])) + 1):
            ties[:] = ties[np.argsort(order.hashed(key, ties))]
        return samples


def checked_lengths(given: Any) -> Indices:
    try:
        values = frameworks.to_numpy(given)
    except ValueError:
        # Ragged: probably the samples themselves.
        values = np.empty(len(given), dtype=object)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise UsageError(
            f"lengths must be one whole number per sample, and this {type(given).__name__} has "
            f"shape {values.shape} and type {values.dtype}. Write [len(s) for s in data]."
        )
    if values.size and values.min() < 0:
        index = int(values.argmin())
        raise UsageError(f"Sample {index} has length {values[index]}. A length is 0 or more.")
    return values.astype(np.int64)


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
