"""The folds: the published ones, and those that keep each source on one side."""

import warnings

import numpy as np
from reader import BadData
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold

SEED = 204


def split(gpu, groups, folds):
    """(train, test) pairs with like shares of each device. `groups`, if given, are not split."""
    grouped = groups is not None
    groups = groups if grouped else np.arange(len(gpu))
    if (count := len(set(groups))) < folds:
        what = "distinct sources" if grouped else "rows"
        raise BadData(f"{folds} folds need as many {what}, and there are {count}. Lower --folds.")
    if np.bincount(gpu).max() >= folds:
        kind = StratifiedGroupKFold if grouped else StratifiedKFold
        splitter = kind(folds, shuffle=True, random_state=SEED)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class")
            pairs = list(splitter.split(gpu, gpu, groups if grouped else None))
        if all(len(test) for _, test in pairs):
            return pairs
    # There are too few rows to balance the devices.
    return list(GroupKFold(folds).split(gpu, gpu, groups))
