"""A whole history as one curve per metric."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from treadle.cli import rows
from treadle.cli.html import downsample
from treadle.cli.html.downsample import Curve
from treadle.storage.fs.locations import Location

_VALUES_PER_BATCH = 1 << 18

# There can be thousands of diagnostics, so each is thinned while it is read.
_MOST_DIAGNOSTIC_POINTS = 20_000


def read(history: Path, run: Location) -> tuple[dict[str, Curve], int]:
    """The curves by name, and the number of damaged lines that were left out."""
    pieces: dict[str, list[Curve]] = defaultdict(list)
    # Rows with the same names make a table, which NumPy cuts into columns.
    tables: dict[tuple[str, ...], list[float]] = defaultdict(list)
    held = damaged = 0
    for lines in rows.blocks(history, run):
        for line, row in zip(lines, rows.parse_all(lines), strict=True):
            if row is None:
                damaged += bool(line.strip())
                continue
            tables[tuple(row)].extend(row.values())
            held += len(row)
        if held >= _VALUES_PER_BATCH:
            _move(tables, pieces)
            held = 0
    _move(tables, pieces)
    return {name: _joined(pieces.pop(name)) for name in list(pieces)}, damaged


def _move(tables: dict[tuple[str, ...], list[float]], pieces: dict[str, list[Curve]]) -> None:
    for names, values in tables.items():
        table = np.array(values, np.float64).reshape(-1, len(names))
        steps = table[:, names.index("step")].astype(np.int64)
        for name, column in zip(names, table.T, strict=True):
            if name in ("step", "epoch"):
                continue
            own = pieces[name]
            own.append(Curve(steps, column.copy()))
            if name.startswith("diagnostics/") and sum(map(len, own)) > 2 * _MOST_DIAGNOSTIC_POINTS:
                own[:] = [downsample.extremes(_joined(own), _MOST_DIAGNOSTIC_POINTS)]
    tables.clear()


def _joined(pieces: list[Curve]) -> Curve:
    steps = np.concatenate([piece.steps for piece in pieces])
    values = np.concatenate([piece.values for piece in pieces])
    return Curve(steps, values)[np.argsort(steps, kind="stable")]
