"""Reading a history that may be huge and still growing, from its start or from its end."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.errors import StorageError

Row = dict[str, Any]

_BLOCK = 1 << 18
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def parse(line: bytes) -> Row | None:
    """The row on a line, or None unless it is an object with a step and only numbers."""
    try:
        row: Row = json.loads(line)
        for name, value in row.items():
            if not isinstance(value, int | float):
                row[name] = _NOT_FINITE[value]
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
        return None
    return row if type(row.get("step")) is int else None


def is_step(row: Row) -> bool:
    """Whether the row is a step's, rather than a validation's."""
    return "train/samples" in row


def blocks(path: Path) -> Iterator[list[bytes]]:
    """The whole lines that the file had when it was opened, many at a time."""
    if not path.exists():
        return
    with path.open("rb") as file:
        left, rest = os.fstat(file.fileno()).st_size, b""
        while block := file.read(min(left, _BLOCK)):
            left -= len(block)
            *lines, rest = (rest + block).split(b"\n")
            yield lines
    # After the last line break may come a row still being written, or cut by a kill.
    if parse(rest) is not None:
        yield [rest]


def forwards(path: Path) -> Iterator[Row]:
    """The rows in order, in constant memory. A damaged line raises `StorageError`."""
    lines = (line for block in blocks(path) for line in block)
    for number, line in enumerate(lines, start=1):
        if (row := parse(line)) is not None:
            yield row
        elif line.strip():
            raise StorageError(
                f"Line {number} of {path} is not a row of history. Mend or delete it."
            )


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
