"""Reading a history that may be huge and still growing, from its start or from its end."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.storage.fs.locations import Location
from treadle.storage.rundir import history

HistoryRow = dict[str, Any]

_BLOCK = 1 << 18
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_DIGITS = bytes.maketrans(b"123456789", b"000000000")


def parse(line: bytes) -> HistoryRow | None:
    """The row on a line, or None unless it is an object with a step and only numbers."""
    try:
        row: HistoryRow = _loads(line)
        for name, value in row.items():
            if not isinstance(value, int | float):
                row[name] = _NOT_FINITE[value]
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
        return None
    return row if type(row.get("step")) is int else None


def parse_all(lines: list[bytes]) -> list[HistoryRow | None]:
    """As `parse` on each line. One call to the decoder is faster, if all are plain rows."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        found: list[Any] = _loads(b"[%b]" % b",".join(lines))
        kinds = set(map(type, itertools.chain.from_iterable(map(dict.values, found))))
        plain = kinds <= {int, float} and all(type(row["step"]) is int for row in found)
        if plain and len(found) == len(lines):
            return found
    return [parse(line) for line in lines]


def _loads(content: bytes) -> Any:
    if b"0" * 309 in content.translate(_DIGITS):
        raise ValueError("A number is too large for a float.")
    return json.loads(content)


def is_step(row: HistoryRow) -> bool:
    """Whether the row is a step's, rather than a validation's."""
    return "train/samples" in row


def blocks(path: Path, run: Location) -> Iterator[list[bytes]]:
    """The whole lines that the file had when it was opened, many at a time."""
    if not path.exists():
        return
    with path.open("rb") as file:
        left, rest = os.fstat(file.fileno()).st_size, bytearray()
        while block := file.read(min(left, _BLOCK)):
            left -= len(block)
            first, *others = block.split(b"\n")
            rest += first
            if len(rest) >= history.MOST_LINE_BYTES:
                raise history.too_long(run)
            if others:
                lines, rest = [bytes(rest), *others[:-1]], bytearray(others[-1])
                yield lines
    # After the last line break may come a row still being written, or cut by a kill.
    if parse(last := bytes(rest)) is not None:
        yield [last]


def forwards(path: Path, run: Location) -> Iterator[HistoryRow]:
    """The rows in the file of `run`, in constant memory. A bad line raises `StorageError`."""
    found = blocks(path, run)
    pairs = (pair for lines in found for pair in zip(lines, parse_all(lines), strict=True))
    for number, (line, row) in enumerate(pairs, start=1):
        if row is not None:
            yield row
        elif line.strip():
            raise history.not_a_row(number, run)


def tail(path: Path, size: int) -> list[bytes]:
    """The whole lines in the last `size` bytes, newest first."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        start = file.seek(max(0, os.fstat(file.fileno()).st_size - size))
        lines = file.read(size).split(b"\n")
    if parse(lines[-1]) is None:
        lines.pop()
    # Unless it begins the file, the first line is only the end of one.
    return [line for line in reversed(lines[bool(start) :]) if line]
