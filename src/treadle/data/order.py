"""The order of an epoch, computed from a key. It is part of the stored format.

Only wrapping 64-bit arithmetic is used, so no NumPy version can change the result.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Order = Callable[[int, int], Indices]
"""The samples at the places from `start` up to `stop`."""

_BLOCK = 4096
_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def hashed(key: int, places: NDArray[np.integer]) -> NDArray[np.uint64]:
    """SplitMix64's output at each place. Distinct places give distinct values."""
    word = (places.astype(np.uint64) + np.uint64(1)) * _GOLDEN + np.uint64(key)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


def in_order(start: int, stop: int) -> Indices:
    return np.arange(start, stop, dtype=np.int64)


def ranked(key: int, length: int) -> Indices:
    """A permutation of `range(length)`, all at once: the places, sorted by their hashes."""
    return np.argsort(hashed(key, in_order(0, length))).astype(np.int64, copy=False)


def shuffled(key: int, length: int) -> Order:
    """A permutation of `range(length)` that needs the same memory at any length."""
    if length <= _BLOCK:
        # A Feistel network mixes poorly on a small domain, where sorting is cheap.
        whole = ranked(key, length)
        return lambda start, stop: whole[start:stop]
    return _in_blocks(lambda places: _permuted(key, length, places), length)


def drawn(key: int, cumulative: NDArray[np.float64], length: int) -> Order:
    """`length` draws with replacement, given the running sum of the weights."""

    def draw(places: Indices) -> Indices:
        uniform = (hashed(key, places) >> np.uint64(11)) * 2.0**-53
        found = np.searchsorted(cumulative, uniform * cumulative[-1], side="right")
        return np.asarray(found, dtype=np.int64)

    return _in_blocks(draw, length)


def _permuted(key: int, length: int, places: Indices) -> Indices:
    """A Feistel network on the smallest square that holds `length`.

    A value that lands beyond `length` goes through again, which keeps it a permutation.
    """
    side = np.uint64(math.isqrt(length - 1) + 1)
    keys = hashed(key, in_order(0, _ROUNDS)).tolist()
    values = places.astype(np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = np.divmod(values[outside], side)
        for round_key in keys:
            left, right = right, (left + hashed(round_key, right) % side) % side
        values[outside] = left * side + right
        outside = values >= length
    return values.astype(np.int64)


def _in_blocks(compute: Callable[[Indices], Indices], length: int) -> Order:
    """Compute a block of places at a time, so that NumPy's cost per call is paid seldom."""
    first, block = 0, in_order(0, 0)

    def order(start: int, stop: int) -> Indices:
        nonlocal first, block
        if start < first or stop > first + len(block):
            first, block = start, compute(in_order(start, min(length, max(stop, start + _BLOCK))))
        return block[start - first : stop - first]

    return order
