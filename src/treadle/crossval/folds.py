"""`Fold`, and reading the splits that folds are made from."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.core import frameworks
from treadle.core.seeds import Seeds
from treadle.errors import UsageError
from treadle.storage.fs.locations import Location

Indices = NDArray[np.int64]
Split = tuple[Indices, Indices]


@dataclass(frozen=True, eq=False)
class Fold:
    """One fold of a cross-validation.

    `index` counts from 0. `train` and `test` are arrays of sample indices. `seed` is the same at
    every launch, and `directory` is for this fold's `Run`.
    """

    index: int
    train: Indices
    test: Indices
    seed: int
    directory: Location


def seed_of(seed: int, index: int) -> int:
    # 31 bits, because some libraries take a seed as a signed integer.
    return Seeds(seed).derive("fold", index) >> 1


def read_splits(splits: Any) -> list[Split]:
    """The (train, test) pairs as arrays of indices."""
    if not isinstance(splits, Iterable) or isinstance(splits, str):
        raise UsageError(
            f"splits must hold (train, test) pairs of indices, and is {splits!r}. With "
            "scikit-learn, pass what the splitter yields, as in KFold(5).split(x, y)."
        )
    read = [_read_pair(index, pair) for index, pair in enumerate(splits)]
    if not read:
        raise UsageError("splits is empty. A generator can be read only once, so call split again.")
    return read


def _read_pair(index: int, pair: Any) -> Split:
    try:
        train, test = pair
    except (TypeError, ValueError):
        raise UsageError(
            f"Split {index} is not a pair. Pass (train, test) for each fold."
        ) from None
    train = _read_indices(f"The training set of split {index}", train)
    test = _read_indices(f"The test set of split {index}", test)
    if len(both := np.intersect1d(train, test)):
        raise UsageError(
            f"Split {index} has sample {both[0]} in both its training and its test set, so its "
            "result would not be out of fold. Take the test samples out of the training set."
        )
    return train, test


def _read_indices(name: str, given: Any) -> Indices:
    try:
        array = frameworks.to_numpy(given)
    except ValueError:  # Ragged lists.
        array = np.empty(())
    if array.ndim == 1 and array.dtype.kind == "b":
        array = np.flatnonzero(array)
    if array.shape == (0,):
        raise UsageError(f"{name} is empty. Use fewer folds.")
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0:
        raise UsageError(
            f"{name} must be a list or array of sample indices, whole numbers from 0, or a mask. "
            "Pass the indices of the samples, not the samples."
        )
    return array.astype(np.int64)


def describe(split: Split) -> dict[str, Any]:
    """What tells a split from another. Order counts, as it changes batches and predictions."""
    train, test = split
    digest = hashlib.sha256(np.concatenate(split).astype("<i8").tobytes()).hexdigest()
    return {"train": len(train), "test": len(test), "sha256": digest}
