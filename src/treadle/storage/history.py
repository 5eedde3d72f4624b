"""`metrics.jsonl`: one JSON object per step and per validation."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from treadle.errors import StorageError, warn
from treadle.metrics.values import Values
from treadle.storage import files

NAME = "metrics.jsonl"

_MOST_DROPPED_BYTES = 16 << 20
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_encode = json.JSONEncoder(allow_nan=False).encode


def history(directory: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The rows of a run's history, in order. Each has `step` and `epoch`. Safe on a live run."""
    folder = files.as_path("directory", directory)
    try:
        content = (folder / NAME).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        if (folder / "run.json").is_file():
            return []
        raise StorageError(
            f"{folder} holds no run. Pass the path that was given as Run(directory=)."
        ) from None
    rows: list[dict[str, Any]] = []
    lines = content.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                rows.append(_row(line))
        except (ValueError, AttributeError):
            # After the last line break may come a row still being written, or cut by a kill.
            if number == len(lines):
                break
            raise StorageError(
                f"Line {number} of {folder / NAME} is not a row of history. Mend or delete it."
            ) from None
    return rows


def _row(line: bytes) -> Values:
    items = json.loads(line).items()
    return Values({name: _NOT_FINITE.get(v, v) if type(v) is str else v for name, v in items})


def as_json(row: Mapping[str, Any]) -> str:
    """A row as strict JSON, in which a number that is not finite is a string."""
    try:
        return _encode(row)
    except ValueError:
        return _encode(
            {k: json.dumps(v) if isinstance(v, float) and not math.isfinite(v) else v
             for k, v in row.items()}
        )  # fmt: skip


class HistoryFile:
    """Appends rows, and knows how long the file is."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / NAME
        self.length = 0
        self.dropped: list[Values] = []
        """The first of the rows that `cut` took away."""

    def cut(self, length: int) -> None:
        """Drop the rows that came after a checkpoint which recorded this length."""
        size = self.path.stat().st_size if self.path.exists() else 0
        kept = self._end_of_whole_lines(min(size, length))
        if kept < length:
            warn(f"{self.path} is not as long as its checkpoint recorded. Some rows are missing.")
        if kept < size:
            self.dropped = self._rows_from(kept)
            os.truncate(self.path, kept)
        self.length = kept

    def _rows_from(self, start: int) -> list[Values]:
        rows = []
        with self.path.open("rb") as file:
            file.seek(start)
            for line in file.read(_MOST_DROPPED_BYTES).splitlines():
                with contextlib.suppress(ValueError, AttributeError):
                    rows.append(_row(line))
        return [row for row in rows if "step" in row]

    def _end_of_whole_lines(self, end: int) -> int:
        while end:
            start = max(0, end - (1 << 16))
            with self.path.open("rb") as file:
                file.seek(start)
                found = file.read(end - start).rfind(b"\n")
            if found >= 0:
                return start + found + 1
            end = start
        return 0

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        content = "".join([as_json(row) + "\n" for row in rows]).encode()
        with files.explained(f"write to {self.path}"), self.path.open("ab") as file:
            # A write that failed on a full disk may have left part of a line.
            if file.tell() > self.length:
                file.truncate(self.length)
            file.write(content)
            file.flush()
            self.length = os.fstat(file.fileno()).st_size

    def sync(self) -> None:
        if self.path.exists():
            files.sync(self.path)
