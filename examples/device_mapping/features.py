"""Inputs for the improved model. Whatever is fitted sees the training rows only."""

import functools
import itertools

import numpy as np
import tokeniser
from reader import STATIC
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import StandardScaler

COMPONENTS = 48


def numbers(kernels):
    """The logarithms of the numeric columns, and of the four ratios of Grewe et al."""
    transfer, wgsize = np.log1p(kernels.launch).T
    column = dict(zip(STATIC, np.log1p(kernels.static).T, strict=True))
    ratios = [
        transfer - np.logaddexp(column["comp"], column["mem"]),
        column["coalesced"] - column["mem"],
        column["localmem"] - column["mem"] + wgsize,
        column["comp"] - column["mem"],
    ]
    return np.column_stack([transfer, wgsize, *column.values(), *ratios])


def scaled(values, train):
    return StandardScaler().fit(values[train]).transform(values)


def ramps(values, train, bins):
    """For each column, how far a value is through each of its quantile bins, from -0.5 to 0.5.

    With these a network learns a threshold as easily as a tree does.
    """
    parts = []
    for column in values.T:
        edges = np.unique(np.quantile(column[train], np.linspace(0, 1, bins + 1)))
        parts.append(np.clip((column[:, None] - edges[:-1]) / np.diff(edges), 0, 1) - 0.5)
    return np.hstack(parts)


@functools.cache
def _terms(source):
    symbols = [symbol for symbol in tokeniser.tokenise(source) if not symbol.isspace()]
    # Variables are named a, b, c and so on, which says nothing about the kernel.
    symbols = ["x" if len(each) == 1 and each.isalpha() else each for each in symbols]
    return [*symbols, *map(" ".join, itertools.pairwise(symbols))]


def bag(kernels, train):
    """The main directions of the sources' counts of symbols, and of pairs of symbols."""
    sources, places = np.unique(kernels.source, return_inverse=True)
    known = np.unique(places[train])
    counter = TfidfVectorizer(analyzer=_terms, sublinear_tf=True).fit(sources[known])
    counts = counter.transform(sources).toarray()
    counts -= counts[known].mean(axis=0)
    directions = np.linalg.svd(counts[known], full_matrices=False).Vh[:COMPONENTS]
    reduced = counts @ directions.T
    return (reduced / (reduced[known].std() or 1))[places]
