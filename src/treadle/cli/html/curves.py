"""A whole history as one curve per metric, and fewer points that draw the same picture."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.storage.fs.locations import Location
from treadle.storage.rundir import history

_VALUES_PER_BATCH = 1 << 18

# There can be thousands of diagnostics, so each is thinned while it is read.
_MOST_DIAGNOSTIC_POINTS = 20_000


@dataclass(frozen=True)
class Curve:
    """A metric's values, in the order of their steps."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]

    def __getitem__(self, chosen: Any) -> "Curve":
        return Curve(self.steps[chosen], self.values[chosen])

    def __len__(self) -> int:
        return len(self.steps)


def extremes(curve: Curve, most: int) -> Curve:
    """About `most` real points: both ends, and each stretch's least, greatest and first gap."""
    if len(curve) <= most:
        return curve
    starts, stretch = _stretches(curve.steps, most // 2)
    finite = np.isfinite(curve.values)
    values = np.where(finite, curve.values, np.nan)
    kept = [np.array([0, len(curve) - 1])]
    bounds = (extreme.reduceat(values, starts)[stretch] for extreme in (np.fmin, np.fmax))
    for wanted in (~finite, *(values == bound for bound in bounds)):
        places = np.flatnonzero(wanted)
        kept.append(places[np.diff(stretch[places], prepend=-1) > 0])
    return curve[np.unique(np.concatenate(kept))]


def means(curve: Curve, count: int) -> Curve:
    """The mean of each of `count` stretches, at its middle. Gaps are left out."""
    curve = curve[np.isfinite(curve.values)]
    if not len(curve):
        return curve
    starts, stretch = _stretches(curve.steps, count)
    sizes = np.bincount(stretch)
    return Curve(curve.steps[starts + sizes // 2], np.bincount(stretch, curve.values) / sizes)


def peaks(curve: Curve, edges: NDArray[np.int64]) -> NDArray[np.float64]:
    """The greatest value from each edge up to the next, or NaN where there is none."""
    found = np.full(len(edges), np.nan)
    np.fmax.at(found, np.searchsorted(edges, curve.steps, "right") - 1, curve.values)
    return found


def spaced(steps: NDArray[np.int64], most: int) -> NDArray[np.int64]:
    """At most `most` of the steps, so that a cluster thins out and a lone one stays."""
    return steps if len(steps) <= most else steps[_stretches(steps, most)[0]]


def _stretches(steps: NDArray[np.int64], count: int) -> tuple[Any, Any]:
    """Cut the steps into equal spans. Returns where each begins, and each point's span."""
    spans = (steps - steps[0]) // ((steps[-1] - steps[0]) // count + 1)
    begins = np.diff(spans, prepend=-1) > 0
    return np.flatnonzero(begins), np.cumsum(begins) - 1


def read(run: Location) -> tuple[dict[str, Curve], int]:
    """The curves by name, and the number of damaged lines that were left out."""
    pieces: dict[str, list[Curve]] = defaultdict(list)
    # Rows with the same names make a table, which NumPy cuts into columns.
    tables: dict[tuple[str, ...], list[float]] = defaultdict(list)
    damaged: list[int] = []
    held = 0
    with history.opened(run) as file:
        for row in history.read_rows(file, run, damaged.append):
            tables[tuple(row)].extend(row.values())
            held += len(row)
            if held >= _VALUES_PER_BATCH:
                _flush(tables, pieces)
                held = 0
    _flush(tables, pieces)
    return {name: _joined(pieces.pop(name)) for name in list(pieces)}, len(damaged)


def _flush(tables: dict[tuple[str, ...], list[float]], pieces: dict[str, list[Curve]]) -> None:
    for names, values in tables.items():
        table = np.array(values, np.float64).reshape(-1, len(names))
        steps = table[:, names.index("step")].astype(np.int64)
        for name, column in zip(names, table.T, strict=True):
            if name in ("step", "epoch"):
                continue
            own = pieces[name]
            own.append(Curve(steps, column.copy()))
            if name.startswith("diagnostics/") and sum(map(len, own)) > 2 * _MOST_DIAGNOSTIC_POINTS:
                own[:] = [extremes(_joined(own), _MOST_DIAGNOSTIC_POINTS)]
    tables.clear()


def _joined(pieces: list[Curve]) -> Curve:
    steps = np.concatenate([piece.steps for piece in pieces])
    values = np.concatenate([piece.values for piece in pieces])
    return Curve(steps, values)[np.argsort(steps, kind="stable")]
