"""A whole history as one curve per metric, and fewer points that draw the same picture."""

import base64
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.storage.fs.locations import Location
from treadle.storage.rundir import history

_VALUES_PER_BATCH = 1 << 18

# There can be thousands of diagnostics, so each is thinned while it is read.
_MOST_DIAGNOSTIC_POINTS = 20_000
_LEAST_POINTS = 60
_MANTISSA_BITS = 24


@dataclass(frozen=True)
class Curve:
    """A metric's values, in the order of their steps."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]

    def __getitem__(self, chosen: Any) -> "Curve":
        return Curve(self.steps[chosen], self.values[chosen])

    def __len__(self) -> int:
        return len(self.steps)


@dataclass(frozen=True)
class Curves:
    """All that a history has."""

    by_name: dict[str, Curve]
    totals: Mapping[str, int]
    """How many values each had before any thinning."""
    damaged_lines: int


def thinned(curve: Curve, most: int) -> Curve:
    """About `most` real points: the ends, and each stretch's extremes, median and first gap.

    The medians keep the page's own medians true.
    """
    if len(curve) <= most:
        return curve
    starts, stretch = _stretches(curve.steps, most // 3)
    finite = np.isfinite(curve.values)
    # Within each stretch the finite values come in order, and then the others by step.
    order = np.lexsort((np.where(finite, curve.values, np.inf), stretch))
    counts = np.add.reduceat(finite.astype(np.int64), starts)
    last = np.maximum(counts - 1, 0)
    gaps = (starts + counts)[counts < np.bincount(stretch)]
    # An even number of values has two in the middle, and always taking one of them would be a bias.
    middle = (last + np.arange(len(starts)) % 2) // 2
    chosen = order[np.concatenate([starts, starts + middle, starts + last, gaps])]
    return curve[np.unique(np.concatenate([chosen, [0, len(curve) - 1]]))]


def shares(lengths: Sequence[int], weights: Sequence[int], points: int) -> list[int]:
    """Divide `points` among curves by weight. What a short one cannot use goes to the others."""
    found, weight = [0] * len(lengths), sum(weights)
    for at in sorted(range(len(lengths)), key=lambda at: lengths[at] / weights[at]):
        found[at] = min(lengths[at], max(_LEAST_POINTS, points * weights[at] // weight))
        points, weight = points - found[at], weight - weights[at]
    return found


def packed(curves: Sequence[Curve]) -> str:
    """Each curve's steps, as differences, and its values, for `unpack` in assets/runs.js.

    They are doubles, stored byte by byte, which compresses best. Whole numbers are exact, and the
    others have a float's precision.
    """
    parts = [np.zeros(0)]
    for curve in curves:
        mantissas, exponents = np.frexp(curve.values)
        with np.errstate(over="ignore"):
            values = np.ldexp(np.round(mantissas * 2**_MANTISSA_BITS), exponents - _MANTISSA_BITS)
        values = np.where(curve.values == np.floor(curve.values), curve.values, values)
        parts += [np.diff(curve.steps.astype(np.float64), prepend=0), values]
    planes = np.concatenate(parts).astype("<f8").view(np.uint8).reshape(-1, 8).T
    return base64.b64encode(zlib.compress(planes.tobytes())).decode()


def spaced(steps: NDArray[np.int64], most: int) -> NDArray[np.int64]:
    """At most `most` of the steps, so that a cluster thins out and a lone one stays."""
    return steps if len(steps) <= most else steps[_stretches(steps, most)[0]]


def _stretches(steps: NDArray[np.int64], count: int) -> tuple[Any, Any]:
    """Cut the steps into equal spans. Returns where each begins, and each point's span."""
    spans = (steps - steps[0]) // ((steps[-1] - steps[0]) // count + 1)
    begins = np.diff(spans, prepend=-1) > 0
    return np.flatnonzero(begins), np.cumsum(begins) - 1


def read(run: Location) -> Curves:
    """Damaged lines are counted and left out."""
    totals: Counter[str] = Counter()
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
                _flush(tables, pieces, totals)
                held = 0
    _flush(tables, pieces, totals)
    return Curves({name: _joined(pieces.pop(name)) for name in list(pieces)}, totals, len(damaged))


def _flush(
    tables: dict[tuple[str, ...], list[float]], pieces: dict[str, list[Curve]], totals: Counter[str]
) -> None:
    for names, values in tables.items():
        table = np.array(values, np.float64).reshape(-1, len(names))
        steps = table[:, names.index("step")].astype(np.int64)
        for name, column in zip(names, table.T, strict=True):
            if name in ("step", "epoch"):
                continue
            own = pieces[name]
            totals[name] += len(steps)
            own.append(Curve(steps, column.copy()))
            if name.startswith("diagnostics/") and sum(map(len, own)) > 2 * _MOST_DIAGNOSTIC_POINTS:
                own[:] = [thinned(_joined(own), _MOST_DIAGNOSTIC_POINTS)]
    tables.clear()


def _joined(pieces: list[Curve]) -> Curve:
    steps = np.concatenate([piece.steps for piece in pieces])
    values = np.concatenate([piece.values for piece in pieces])
    return Curve(steps, values)[np.argsort(steps, kind="stable")]
