"""TensorBoard's event files. Importing this imports TensorBoard."""

import io
import os
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from treadle.sinks.trackers.points import Points
from treadle.storage.fs import files

_NAME = "events.out.tfevents.{}.treadle"

# A record is its length and that length's checksum, the event, and the event's checksum.
_HEAD = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


def begin(folder: Path, step: int) -> Path:
    """Make a new file, which tells a reader to forget what it has seen from `step` on."""
    folder.mkdir(parents=True, exist_ok=True)
    # Files are read in the order of their names, and this machine's clock may be behind.
    stamp = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in _files(folder))])
    path = folder / _NAME.format(stamp)
    path.write_bytes(head(step))
    return path


def head(step: int | None) -> bytes:
    """How a file begins. With a `step`, a reader forgets what it has seen from there on."""
    version = _record(Event(wall_time=time.time(), file_version="brain.Event:2"))
    if step is None:
        return version
    start = Event(wall_time=time.time(), step=step, session_log=SessionLog(status=SessionLog.START))
    return version + _record(start)


class EventFile:
    """Appends events to a new file in `folder`. `since` is the first step wanted."""

    def __init__(self, folder: Path, step: int, *, ours: bool) -> None:
        """Events from `step` on are deleted if they are `ours`, and are otherwise superseded."""
        # The last step is written again: the files and the history may differ in its validations.
        self.since = min(step, last_step(folder))
        if ours:
            cut(folder, self.since)
        self.path = begin(folder, self.since)

    def add(self, rows: Iterable[Points]) -> None:
        files.unshare(self.path)
        with self.path.open("ab") as file:
            file.writelines(map(record, rows))

    def flush(self) -> None:
        """Each `add` has written its own."""

    def is_there(self) -> bool:
        return self.path.exists()


def record(points: Points) -> bytes:
    event = Event(wall_time=time.time(), step=points.step)
    for name, value in points.values.items():
        event.summary.value.add(
            tag=name.encode(errors="backslashreplace").decode(), simple_value=value
        )
    return _record(event)


def last_step(folder: Path) -> int:
    """The step of the last whole event, or 0."""
    for path in reversed(_files(folder)):
        if steps := [step for step, _ in _events(path)]:
            return steps[-1]
    return 0


def cut(folder: Path, step: int) -> None:
    """Drop the events from `step` on, and any that was written only in part."""
    for path in reversed(_files(folder)):
        if end := max((end for at, end in _events(path) if at < step), default=0):
            files.unshare(path)
            os.truncate(path, end)
            return
        path.unlink()


def _files(folder: Path) -> list[Path]:
    # Cutting a link would cut whatever it points to.
    return sorted(path for path in folder.glob(_NAME.format("[0-9]*")) if not path.is_symlink())


def _record(event: Event) -> bytes:
    content = io.BytesIO()
    RecordWriter(content).write(event.SerializeToString())
    return content.getvalue()


def _events(path: Path) -> Iterator[tuple[int, int]]:
    """The step of each event that holds values, and where in the file it ends."""
    size, end = path.stat().st_size, 0
    with path.open("rb") as file:
        while end + _HEAD.size <= size:
            length, _ = _HEAD.unpack(file.read(_HEAD.size))
            end += _HEAD.size + length + _CHECKSUM_BYTES
            if not length or end > size:
                return
            try:
                event = Event.FromString(file.read(length + _CHECKSUM_BYTES)[:length])
            except DecodeError:
                return
            if event.HasField("summary"):
                yield event.step, end
