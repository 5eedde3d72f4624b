"""TensorBoard's event files, on a disk or in an object store. This imports TensorBoard."""

import contextlib
import io
import os
import re
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import PIL.Image
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from treadle.errors.redaction import printable
from treadle.sinks.display import in_words
from treadle.sinks.trackers.tracker import Points
from treadle.storage.fs import drivers, files, objects
from treadle.storage.fs.background import BackgroundJob
from treadle.storage.fs.locations import Address, Location

_OBJECT_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.treadle\.(\d+)-(\d+)")
_SECONDS_BETWEEN_UPLOADS = 60

_FILE_NAME = "events.out.tfevents.{}.treadle"

# A record is its length and that length's checksum, the event, and the event's checksum.
_HEAD = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


class EventFile:
    """Appends events to a new file in `folder`. `since` is the first step wanted."""

    def __init__(self, folder: Path, step: int, hparams: Summary, *, ours: bool) -> None:
        """Events from `step` on are deleted if they are `ours`, and are otherwise superseded."""
        # The last step is written again: the files and the history may differ in its validations.
        self.since = min(step, _last_step(folder))
        if ours:
            _truncate(folder, self.since)
        folder.mkdir(parents=True, exist_ok=True)
        # Files are read in the order of their names, and this machine's clock may be behind.
        later = (int(path.name.split(".")[3]) + 1 for path in _files(folder))
        self.path = folder / _FILE_NAME.format(max([int(time.time()), *later]))
        self.path.write_bytes(_header(self.since, hparams))

    def add(self, rows: Iterable[Points], run: Location | None) -> None:
        files.unshare(self.path)
        with self.path.open("ab") as file:
            file.writelines(_record(points, run) for points in rows)

    def flush(self) -> None:
        """Each `add` has written its own."""

    def is_there(self) -> bool:
        return self.path.exists()


class EventObjects:
    """Uploads events while training goes on. An object is written once, and named for its steps."""

    def __init__(self, folder: Address, step: int, hparams: Summary, *, ours: bool) -> None:
        """The arguments and `since` are as for `EventFile`."""
        matches = filter(None, map(_OBJECT_NAME.fullmatch, objects.entries(folder)))
        found = sorted((int(m[1]), int(m[2]), int(m[3]), m[0]) for m in matches)
        self.since = min(step, found[-1][2]) if found else 0
        # Files are read in the order of their names, and this machine's clock may be behind.
        self._stamp = found[-1][0] if found else 0
        while ours and found and found[-1][2] >= self.since:
            _, first, _, name = found.pop()
            self.since = min(self.since, first)
            objects.delete(folder / name)
        self._folder = folder
        self._head = _header(self.since, hparams)
        self._records: list[bytes] = []
        self._first = self._last = self.since
        self._uploaded = time.monotonic()
        self._background = BackgroundJob()

    def add(self, rows: Iterable[Points], run: Location | None) -> None:
        for points in rows:
            due = time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS
            # While the store is out, the events gather here.
            if due and points.step != self._last and not self._background.is_busy():
                self._upload()
            self._first = self._first if self._records else points.step
            self._last = points.step
            self._records.append(_record(points, run))

    def flush(self) -> None:
        """Return when all is in the store. The next launch makes up for a failure."""
        self._upload(briefly=True)
        self._background.wait()

    def is_there(self) -> bool:
        return True

    def _upload(self, *, briefly: bool = False) -> None:
        if not self._records:
            return
        self._stamp = max(int(time.time()), self._stamp + 1)
        name = f"events.out.tfevents.{self._stamp}.treadle.{self._first}-{self._last}"
        content = b"".join([self._head, *self._records])
        self._head, self._records, self._uploaded = _header(), [], time.monotonic()

        def write() -> None:
            with drivers.single_attempt() if briefly else contextlib.nullcontext():
                objects.write(self._folder / name, content)

        self._background.start(write)


def as_hparams(settings: Mapping[str, Any]) -> Summary:
    def plain(value: Any) -> Any:
        is_number = isinstance(value, int | float) and abs(value) < 1e308
        return value if is_number else printable(in_words(value))

    return hparams_pb({printable(name): plain(value) for name, value in settings.items()})


def _record(points: Points, run: Location | None) -> bytes:
    event = Event(wall_time=time.time(), step=points.step)
    for name, value in points.values.items():
        event.summary.value.add(tag=_tag(name), simple_value=value)
    images, texts = points.samples(run)
    for name, pictures in images.items():
        for place, png in enumerate(pictures):
            width, height = PIL.Image.open(io.BytesIO(png)).size
            image = Summary.Image(width=width, height=height, encoded_image_string=png)
            event.summary.value.add(tag=_tag(f"{name}/{place}" if place else name), image=image)
    for name, written in texts.items():
        shown = [*map(_as_markdown, written)]
        event.summary.MergeFrom(text_pb(_tag(name), shown if shown[1:] else shown[0]))
    return _framed(event)


def _tag(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _as_markdown(text: str) -> str:
    """All but plain prose becomes a block of code, which TensorBoard shows as it is."""
    is_prose = text[:1].isalpha() and not re.search(r"[\n\\`*_\[<&]|  ", text)
    return text if is_prose else "    " + text.replace("\n", "\n    ")


def _last_step(folder: Path) -> int:
    """The step of the last whole event, or 0."""
    for path in reversed(_files(folder)):
        if steps := [step for step, _ in _events(path)]:
            return steps[-1]
    return 0


def _truncate(folder: Path, step: int) -> None:
    """Drop the events from `step` on, and any that was written only in part."""
    for path in reversed(_files(folder)):
        if end := max((end for at, end in _events(path) if at < step), default=0):
            files.unshare(path)
            os.truncate(path, end)
            return
        path.unlink()


def _files(folder: Path) -> list[Path]:
    # Cutting a link would cut whatever it points to.
    return sorted(
        path for path in folder.glob(_FILE_NAME.format("[0-9]*")) if not path.is_symlink()
    )


def _framed(event: Event) -> bytes:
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


def _header(step: int | None = None, hparams: Summary | None = None) -> bytes:
    """How a file begins. With a `step`, a reader forgets what it has seen from there on."""
    version = _framed(Event(wall_time=time.time(), file_version="brain.Event:2"))
    if step is None:
        return version
    start = Event(wall_time=time.time(), step=step, session_log=SessionLog(status=SessionLog.START))
    return (
        version + _framed(start) + _framed(Event(wall_time=time.time(), step=step, summary=hparams))
    )
