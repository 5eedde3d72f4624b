"""A history as CSV."""

import csv
import itertools
import json
import math
from pathlib import Path

from treadle.cli import rows
from treadle.errors.redaction import clean_line
from treadle.storage.fs.locations import Location

_FORMULA_STARTS = ("=", "+", "-", "@")


def write(history: Path, run: Location, target: Path) -> tuple[int, int]:
    """Write a line per row and a column per name, and return how many of each there are."""
    names, count = dict.fromkeys(("step", "epoch")), 0
    for row in rows.forwards(history, run):
        names.update(row)
        count += 1
    written = 0
    with target.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        # Quoted, because some spreadsheets would start a new cell at a semicolon.
        csv.writer(file, quoting=csv.QUOTE_ALL).writerow(map(_heading, names))
        writer = csv.writer(file)
        # Rows that a live run has added since may have names that the heading lacks.
        for row in itertools.islice(rows.forwards(history, run), count):
            writer.writerow([_cell(row.get(name)) for name in names])
            written += 1
    return written, len(names)


def _heading(name: str) -> str:
    """A spreadsheet takes a cell that starts with an apostrophe for text."""
    text = clean_line(name)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _cell(value: float | None) -> object:
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
