"""The history: one JSON object per step and per validation."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from treadle.addresses import Place, as_place
from treadle.errors import StorageError, warn
from treadle.metrics.values import Values
from treadle.storage import places, scratch, segments, status_file, untrusted

NAME = segments.WHOLE

_MOST_DROPPED_BYTES = 16 << 20
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_encode = json.JSONEncoder(allow_nan=False).encode


def history(directory: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The rows of a run's history, in order. Each has `step` and `epoch`. Safe on a live run."""
    folder = as_place("directory", directory)
    with on_disk(folder) as file:
        content = places.read(file)
    if not content and places.size(folder / status_file.NAME) is None:
        raise StorageError(
            f"{folder} holds no run. Pass the path that was given as Run(directory=)."
        )
    rows: list[dict[str, Any]] = []
    lines = (content or b"").removeprefix(b"\xef\xbb\xbf").split(b"\n")
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                rows.append(_row(line))
        except (ValueError, AttributeError):
            # After the last line break may come a row still being written, or cut by a kill.
            if number == len(lines):
                break
            raise not_a_row(number, folder) from None
    return rows


def not_a_row(number: int, run: Place) -> StorageError:
    where = run / NAME if isinstance(run, Path) else f"the history in {run}"
    return StorageError(f"Line {number} of {where} is not a row of history. Mend or delete it.")


@contextlib.contextmanager
def on_disk(run: Place, last: int | None = None) -> Iterator[Path]:
    """A run's history as one file, which may not exist. A copy may hold only the `last` bytes."""
    if isinstance(run, Path):
        own = untrusted.plain_file(run / NAME)
        # A run that was copied here from a store has segments until it is resumed.
        if not segments.pieces(segments.listed(run)):
            yield own
            return
    with scratch.folder() as folder:
        with (folder / NAME).open("wb") as file:
            segments.copy(run, file, last)
        yield folder / NAME


def size(run: Place) -> int:
    """How many bytes of history are stored."""
    return sum(each.end - each.start for each in segments.chain(segments.listed(run)))


def modified(run: Place) -> float | None:
    """The Unix time at which the last row was stored."""
    linked = segments.chain(segments.listed(run))
    return places.modified(linked[-1].file) if linked else None


def _row(line: bytes) -> Values:
    items = untrusted.loads(line).items()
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


class Log(Protocol):
    """The history's bytes, on a disk or in a store."""

    length: int

    @property
    def path(self) -> Place: ...

    def cut(self, length: int, most: int) -> tuple[int, bytes]:
        """Keep `length` bytes. Returns how many of them exist, and about `most` of the rest."""

    def append(self, content: bytes) -> None: ...

    def sync(self) -> None:
        """Make all that was appended last."""


class History:
    """Appends rows, and cuts them back."""

    def __init__(self, log: Log) -> None:
        self.path = log.path
        self.dropped: list[Values] = []
        """The first of the rows that `cut` took away."""
        self._log = log

    @property
    def length(self) -> int:
        """In bytes."""
        return self._log.length

    def cut(self, length: int) -> None:
        """Drop the rows that came after a checkpoint which recorded this length."""
        kept, dropped = self._log.cut(length, _MOST_DROPPED_BYTES)
        if kept < length:
            warn(
                "history-short",
                f"{self.path} is not as long as its checkpoint recorded. Some rows are missing.",
            )
        self.dropped = []
        for line in dropped.splitlines():
            with contextlib.suppress(ValueError, AttributeError):
                if type((row := _row(line)).get("step")) is int:
                    self.dropped.append(row)

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._log.append("".join([as_json(row) + "\n" for row in rows]).encode())
