"""The history: one JSON object per step and per validation."""

import contextlib
import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Protocol

from treadle.errors import StorageError, UsageError, warn
from treadle.metrics.values import MetricValues
from treadle.storage.checkpoint.reader import StoredCheckpoint
from treadle.storage.fs import file_io, files, scratch, segments, untrusted
from treadle.storage.fs.locations import Location, as_location
from treadle.storage.rundir import status_file

NAME = segments.WHOLE
DROPPED = "dropped"
MOST_LINE_BYTES = 16 << 20

AFTER_CHECKPOINT = "time/checkpoint"
"""Marks a row with the save that it followed, by handlers that a resume does not call again."""

_MOST_COMPARED_BYTES = 16 << 20
_LOOK_BACK_BYTES = 1 << 18
_OUR_ROW = re.compile(rb'\{"step": (\d{1,18}), .*\}\r?\n')
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_encode = json.JSONEncoder(allow_nan=False).encode


def history(directory: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The rows of a run's history, in order. Each has `step` and `epoch`. Safe on a live run."""
    folder = as_location("directory", directory)
    rows: list[dict[str, Any]] = []
    with on_disk(folder) as path:
        if not file_io.size(path):
            if file_io.size(folder / status_file.NAME) is None:
                raise StorageError(
                    f"{folder} holds no run. Pass the path that was given as Run(directory=)."
                )
            return rows
        with path.open("rb") as file:
            for number, line in enumerate(_lines(file, folder), start=1):
                if (row := _row(line)) is not None:
                    rows.append(row)
                elif not line.endswith(b"\n"):
                    break  # It is still being written, or was cut by a kill.
                elif not _is_blank(line):
                    raise not_a_row(number, folder)
    return rows


def not_a_row(number: int, run: Location) -> StorageError:
    return StorageError(
        f"Line {number} of {_name(run)} is not a row of history. Repair or delete it."
    )


def too_long(run: Location) -> StorageError:
    return StorageError(
        f"A line of {_name(run)} is longer than the limit of {MOST_LINE_BYTES >> 20} MiB, so it is "
        "no row of history. Delete that line."
    )


def _name(run: Location) -> str:
    return str(run / NAME) if isinstance(run, Path) else f"the history in {run}"


def _lines(file: IO[bytes], run: Location) -> Iterator[bytes]:
    while line := file.readline(MOST_LINE_BYTES + 1):
        if len(line) > MOST_LINE_BYTES:
            raise too_long(run)
        yield line


def _is_blank(line: bytes) -> bool:
    return not line.removeprefix(b"\xef\xbb\xbf").strip()


@contextlib.contextmanager
def on_disk(run: Location, last: int | None = None) -> Iterator[Path]:
    """A run's history as one file, which may not exist. A copy may hold only the `last` bytes."""
    if isinstance(run, Path):
        own = files.plain_file(run / NAME)
        # A run that was copied here from a store has segments until it is resumed.
        if not segments.pieces(segments.listed(run)):
            yield own
            return
    with scratch.folder() as folder:
        with (folder / NAME).open("wb") as file:
            segments.copy(run, file, last)
        yield folder / NAME


def size(run: Location) -> int:
    """How many bytes of history are stored."""
    return sum(each.end - each.start for each in segments.chain(segments.listed(run)))


def modified(run: Location) -> float | None:
    """The Unix time at which the last row was stored."""
    linked = segments.chain(segments.listed(run))
    return file_io.modified(linked[-1].file) if linked else None


def _row(line: bytes) -> MetricValues | None:
    try:
        items = untrusted.loads(line).items()
    except (ValueError, AttributeError):
        return None
    return MetricValues({name: _NOT_FINITE.get(v, v) if type(v) is str else v for name, v in items})


def _step_of(line: bytes) -> int | None:
    """The step of the row on a line. Parsing every row of a long run would make a resume slow."""
    if match := _OUR_ROW.fullmatch(line):
        return int(match[1])
    step = (_row(line) or MetricValues()).get("step")
    # A table library may have saved it as a float.
    return int(step) if type(step) is int or (type(step) is float and step.is_integer()) else None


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
    def path(self) -> Location: ...

    def open(self) -> None:
        """Take up what is stored, to append to it."""

    def is_disturbed(self) -> bool:
        """Whether something else has changed its length since."""

    def replace_end(self, count: int, content: bytes) -> None:
        """Put `content` in place of the last `count` bytes."""

    def append(self, content: bytes) -> None: ...

    def sync(self) -> None:
        """Make all that was appended last."""


@dataclass(frozen=True)
class HistoryPosition:
    """A place in a history: after the rows of earlier steps, and after `rows` of `step`'s own."""

    step: int = 0
    rows: int | None = 0
    """None stands for all of them."""
    length: int = 0
    """The bytes up to there, unless the file was saved again by another program."""
    save: int | None = None
    """The number of the save that was made there."""

    @classmethod
    def of(cls, stored: StoredCheckpoint | None) -> "HistoryPosition":
        if stored is None:
            return cls()
        fields, save = stored.fields, stored.read("events")["counts"].get("checkpoint", 0)
        return cls(fields["step"], fields["history_rows"], fields["history_bytes"], save)


@dataclass
class _Division:
    """A history's lines, told apart by whether they come before a mark."""

    tail: int = 0
    """How many bytes there are from the first line that does not."""
    stragglers: bytearray = field(default_factory=bytearray)
    """The lines in the tail that do."""
    later: list[MetricValues] = field(default_factory=list)
    """The first of the rows that do not."""
    rows: int = 0
    """How many of the mark's own step do."""
    missing: bool = False


def _divided(run: Location, mark: HistoryPosition) -> _Division:
    """Where the mark should be is looked at first. What the rows say decides."""
    length = size(run)
    if length >= mark.length > _LOOK_BACK_BYTES:
        last = length - mark.length + _LOOK_BACK_BYTES
        with on_disk(run, last) as path, path.open("rb") as file:
            file.seek(-last, os.SEEK_END)
            next(lines := _lines(file, run))
            if (step := _step_of(next(lines, b""))) is not None and step < mark.step:
                return _divide(lines, mark, shorter=False, reached=step)
    if not length:
        return _divide((), mark, shorter=mark.length > 0)
    with on_disk(run) as path, path.open("rb") as file:
        return _divide(_lines(file, run), mark, shorter=length < mark.length)


def _divide(
    lines: Iterable[bytes], mark: HistoryPosition, *, shorter: bool, reached: int = 0
) -> _Division:
    found, counted, damaged = _Division(), 0, False
    for line in lines:
        whole, step = line.endswith(b"\n"), _step_of(line)
        if step is None:
            stays = whole and not found.tail and _is_blank(line)
            damaged |= not _is_blank(line)
        elif step == mark.step:
            counted += 1
            stays = mark.rows is None or counted <= mark.rows or _follows_save(line, mark)
            found.rows += stays
        else:
            stays = step < mark.step
        if stays and step is not None:
            found.missing |= (shorter or damaged) and step > reached + 1
            reached = step
        if stays and whole and not found.tail:
            continue
        found.tail += len(line)
        if stays:
            found.stragglers += line if whole else line + b"\n"
        elif step is not None and found.tail < _MOST_COMPARED_BYTES and (row := _row(line)):
            found.later += [row] * (row.get("step") == step)
    ends_early = reached < mark.step - 1 or (mark.rows is None and reached < mark.step)
    found.missing |= found.rows < (mark.rows or 0) or (shorter and ends_early)
    return found


def _follows_save(line: bytes, mark: HistoryPosition) -> bool:
    return (
        mark.save is not None and (_row(line) or MetricValues()).get(AFTER_CHECKPOINT) == mark.save
    )


def lacks_rows(run: Location, mark: HistoryPosition) -> bool:
    """Whether rows from before the mark are gone."""
    return _divided(run, mark).missing


class History:
    """Appends rows, and takes out those that a resume will make again."""

    def __init__(self, run: Location, log: Log) -> None:
        self.path = log.path
        self._run = run
        self._log = log
        self._resumed_at: HistoryPosition | None = None
        self._step = self._rows = 0

    def open(self, mark: HistoryPosition) -> None:
        """Note where the run goes on. Nothing is taken out until `begin`."""
        self._log.open()
        self._resumed_at = mark

    def begin(self) -> list[MetricValues]:
        """Before any work. Returns the first of the rows that it took out."""
        later = [] if self._resumed_at is None else self._cut(self._resumed_at)
        self._resumed_at = None
        return later

    def fields(self, step: int) -> dict[str, int]:
        """What a checkpoint of this step records, for `HistoryPosition.of`."""
        rows = self._rows if step == self._step else 0
        return {"history_bytes": self._log.length, "history_rows": rows}

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        if self._log.is_disturbed():
            self._cut(HistoryPosition(self._step, self._rows, self._log.length))
        step, count, lines = self._step, self._rows, []
        for row in rows:
            step, count = row["step"], count + 1 if row["step"] == step else 1
            lines.append(as_json(row) + "\n")
        if max(map(len, lines), default=0) > MOST_LINE_BYTES:
            raise UsageError(
                f"A row of the history would be longer than the limit of {MOST_LINE_BYTES >> 20} "
                "MiB. Report fewer metrics, or shorten their names."
            )
        self._log.append("".join(lines).encode())
        self._step, self._rows = step, count

    def _cut(self, mark: HistoryPosition) -> list[MetricValues]:
        self._log.open()
        found = _divided(self._run, mark)
        if found.tail:
            self._set_aside(found.tail, mark.step)
        self._log.replace_end(found.tail, bytes(found.stragglers))
        self._step, self._rows = mark.step, found.rows
        if found.missing:
            warn(
                "history-short",
                f"Some rows are missing from the history {self.path}, up to step {mark.step:,}: "
                "something else has cut or edited it. The run goes on, and adds to what is left. "
                f"Any lines that it could not read are in {self._run / DROPPED}.",
            )
        return found.later

    def _set_aside(self, count: int, step: int) -> None:
        """Named for its content, so that doing it again after a kill leaves one file."""
        with on_disk(self._run, count) as path, path.open("rb") as file:
            start = file.seek(-count, os.SEEK_END)
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
            file.seek(start)
            file_io.write_from(self._run / DROPPED / f"after-step-{step:09d}-{digest}.jsonl", file)
