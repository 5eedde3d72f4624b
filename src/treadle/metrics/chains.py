"""Merging metrics in a tree, for many processes.

A chain stands for some neighbouring metrics of one name. Usually it is just their merge. But a sum
of floats depends on how it is grouped, so an `exact` chain keeps its terms in order, as plain
numbers, to be added at the end. Metrics of other classes it keeps whole.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from treadle.metrics.accumulator import merged_as
from treadle.metrics.media import Media
from treadle.metrics.metric import Mapped, Metric
from treadle.metrics.reducers import Collect, Last, Max, Mean, Min, Reduce, Sum, Unreduced
from treadle.metrics.throughput import Rate, rate_over
from treadle.metrics.values import NUMBER

_ANY_GROUPING = (Min, Max, Last, Collect, Unreduced, Reduce, Media)


class _Terms(NamedTuple):
    """Two or more metrics, whose merge adds up each column. `last` is the last of them."""

    last: Metric
    columns: list[list[Any]]


Chain = list[Metric | _Terms]
Chains = dict[str, Chain]


def chained(named: Sequence[tuple[str, Metric]], *, exact: bool) -> Chains:
    """The chains of fetched metrics."""
    chains: Chains = {name: [metric] for name, metric in named}
    if len(chains) == len(named):
        return chains
    # By halves, because a merge may nest its two sides, and pickling is recursive.
    half = len(named) // 2
    return joined(chained(named[:half], exact=exact), chained(named[half:], exact=exact), exact)


def joined(left: Chains, right: Chains, exact: bool) -> Chains:
    both = dict(left)
    for name, chain in right.items():
        if (held := both.get(name)) is not None:
            chain = [*held[:-1], *_linked(name, held[-1], chain[0], exact), *chain[1:]]
        both[name] = chain
    return both


def folded(name: str, chain: Chain, held: Metric | None = None) -> Metric:
    """What merging each of the chain's metrics in turn into `held` gives."""
    for link in chain:
        if isinstance(link, _Terms):
            if held is not None and (longer := _with_terms(held, link)) is not None:
                held, link = None, longer
            sums = [functools.reduce(operator.add, column) for column in link.columns]
            link = _rebuilt(link.last, sums)
        held = link._unshared() if held is None else merged_as(name, held, link)
    assert held is not None
    return held


def unfolded(chain: Chain) -> Iterator[Metric]:
    """Metrics that, merged in turn into another, give what the chain's own would."""
    for link in chain:
        if isinstance(link, _Terms):
            yield from (_rebuilt(link.last, terms) for terms in zip(*link.columns, strict=True))
        else:
            yield link


def _linked(name: str, left: Metric | _Terms, right: Metric | _Terms, exact: bool) -> Chain:
    if (
        not isinstance(left, _Terms)
        and not isinstance(right, _Terms)
        and (not exact or (_kind(left) == _kind(right) and _kind(left)[-1] in _ANY_GROUPING))
    ):
        return [merged_as(name, left._unshared(), right)]
    return [left, right] if (terms := _with_terms(left, right)) is None else [terms]


def _with_terms(*links: Metric | _Terms) -> _Terms | None:
    """The terms of two links, if both are sums of the same kind."""
    left, right = (each if isinstance(each, _Terms) else _as_terms(each) for each in links)
    if left is None or right is None or _kind(left.last) != _kind(right.last):
        return None
    return _Terms(right.last, [*map(operator.add, left.columns, right.columns)])


def _kind(metric: Metric) -> tuple[type, ...]:
    return (Mapped, *_kind(metric._inner)) if type(metric) is Mapped else (type(metric),)


def _as_terms(metric: Metric) -> _Terms | None:
    inner = metric
    while type(inner) is Mapped:
        inner = inner._inner
    if type(inner) is Mean:
        return _Terms(metric, [[inner._total], [inner._weight]])
    if type(inner) is Rate:
        return _Terms(metric, [[float(inner._count)], [inner._seconds]])
    if type(inner) is Sum and type(inner._value) in NUMBER and not inner._elementwise:
        return _Terms(metric, [[inner._value]])
    return None


def _rebuilt(like: Metric, terms: Sequence[Any]) -> Metric:
    if type(like) is Mapped:
        return Mapped(_rebuilt(like._inner, terms), like._fn)
    if type(like) is Mean:
        total, weight = terms
        return Mean._from_parts(total / weight if weight else float("nan"), weight, total)
    return rate_over(*terms) if type(like) is Rate else Sum(*terms)
