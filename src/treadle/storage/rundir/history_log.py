"""The history's bytes: one file on a disk, or a chain of segments in an object store.

A store cannot append, so a segment is an object that never changes, named for the bytes that it
holds. Small ones are joined once, so no byte goes up more than twice.
"""

import contextlib
import contextvars
import os
import re
import shutil
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from msgspec import Struct

from treadle.errors import StorageError
from treadle.storage.fs import file_io, files, objects
from treadle.storage.fs.locations import Address, Location

FILE = "metrics.jsonl"
"""The file on a disk. A run that was copied into a store has it there, as its first segment."""
FOLDER = "history"

_NAME = re.compile(r"\d{15}-\d{15}\.jsonl")
_JOINED_COUNT = 32
_JOINED_BYTES = 1 << 20
_THREADS = 8
_ATTEMPTS = 5


class Segment(Struct, frozen=True):
    start: int
    end: int
    file: Location
    intact: bool = True


def stored(run: Location) -> list[Segment]:
    """The segments that make up the history, in order."""
    return _chain(list_segments(run))


def list_segments(run: Location) -> list[Segment]:
    """All segments, with those that a longer one covers and those that were cut short."""
    found = []
    for name, size in file_io.file_sizes(run / FOLDER, _NAME).items():
        start, end = map(int, name.removesuffix(".jsonl").split("-"))
        found.append(Segment(start, end, run / FOLDER / name, size == end - start))
    if whole := file_io.size(file_io.plain_file(run / FILE)):
        found.append(Segment(0, whole, run / FILE))
    return found


def _chain(segments: Sequence[Segment]) -> list[Segment]:
    """Copying a run back to where it came from leaves an outdated `FILE` beside its segments."""
    choices = _linked(segments), _linked(uploaded(segments))
    return max(choices, key=lambda linked: sum(each.end - each.start for each in linked))


def uploaded(segments: Sequence[Segment]) -> list[Segment]:
    """Those that were written in a store."""
    return [each for each in segments if each.file.name != FILE]


def _linked(segments: Sequence[Segment]) -> list[Segment]:
    found: list[Segment] = []
    for segment in sorted(segments, key=lambda each: (each.start, -each.end)):
        if segment.intact and segment.start >= end_of(found):
            found.append(segment)
    return found


def end_of(linked: Sequence[Segment]) -> int:
    return linked[-1].end if linked else 0


def copy(run: Location, file: IO[bytes], last: int | None = None) -> None:
    """Fill `file` with the whole, or with the segments that hold the `last` bytes."""
    from concurrent.futures import ThreadPoolExecutor  # Slow to import, for a local run.

    for _ in range(_ATTEMPTS):
        linked = stored(run)
        wanted = [each for each in linked if last is None or each.end > end_of(linked) - last]
        file.seek(0)
        file.truncate()
        # A live run deletes segments once it has joined them.
        with contextlib.suppress(FileNotFoundError), ThreadPoolExecutor(_THREADS) as pool:
            for first in range(0, len(wanted), _THREADS):
                file.writelines(pool.map(_read, wanted[first : first + _THREADS]))
            return
    raise StorageError(f"The history in {run} keeps changing while it is read. Try again.")


def _read(segment: Segment) -> bytes:
    if (content := file_io.read(segment.file, segment.end - segment.start)) is None:
        raise FileNotFoundError(f"{segment.file} is gone")
    return content


def _name(start: int, end: int) -> str:
    return f"{start:015d}-{end:015d}.jsonl"


class FileLog:
    """One file on a disk."""

    def __init__(self, run: Path) -> None:
        self.path = run / FILE
        self.length = 0
        self._unsynced: deque[Path] = deque()

    def open(self) -> None:
        """Find the end of what is stored, to append there."""
        self._join_segments()
        self.length = file_io.size(self.path) or 0

    def is_disturbed(self) -> bool:
        """Whether something else has changed its length since."""
        return (file_io.size(files.plain_file(self.path)) or 0) != self.length

    def replace_end(self, count: int, content: bytes) -> None:
        """Put `content` in place of the last `count` bytes."""
        if count or self.is_disturbed():
            self.open()
        kept = self.length - count
        if content:
            # In one go, or a kill could leave rows that must stay only among the dropped ones.
            with files.replacing(self.path) as new, self.path.open("rb") as old:
                shutil.copyfileobj(old, new)
                new.truncate(new.seek(kept))
                new.write(content)
        elif count:
            files.unshare(self.path)
            os.truncate(self.path, kept)
        self.length = kept + len(content)

    def _join_segments(self) -> None:
        """Take up the history of a run that was copied here from an object store."""
        if found := uploaded(list_segments(self.path.parent)):
            with files.replacing(self.path) as file:
                copy(self.path.parent, file)
            for segment in found:
                file_io.delete(segment.file)
            # Or a power cut could bring back rows that are about to be cut.
            files.sync(self.path.parent / FOLDER)

    def append(self, content: bytes) -> None:
        files.unshare(self.path)
        try:
            with self.path.open("ab") as file:
                file.write(content)
        except OSError:
            # A full disk may have taken part of a line.
            with contextlib.suppress(OSError):
                os.truncate(self.path, self.length)
            raise
        self.length += len(content)

    def attach(self, name: str, content: bytes) -> None:
        """Store a file that rows will name. It is as safe from a power cut as they are."""
        path = self.path.parent / name
        with files.explained(f"write {path}"):
            files.refuse_link(path.parent)
            if file_io.read(path) != content:
                files.make_folder(path.parent)
                partial = path.with_name(".partial")
                partial.unlink(missing_ok=True)
                partial.write_bytes(content)
                os.replace(partial, path)
        self._unsynced.append(path)

    def sync(self) -> None:
        attached = {self._unsynced.popleft() for _ in range(len(self._unsynced))}
        for path in (*attached, *{each.parent for each in attached}):
            # The user may have deleted some, to make room.
            with contextlib.suppress(FileNotFoundError):
                files.sync(path)
        if self.path.exists():
            files.sync(self.path)

    def unsent(self) -> dict[str, bytes]:
        """The objects that a store lacks, by their paths in the run."""
        return {}


class SegmentedLog:
    """As `FileLog`, but `append` only remembers. `sync` uploads, and two threads may call it."""

    def __init__(self, run: Address, fence: Callable[[], None], check: Callable[[], None]) -> None:
        """Both functions raise if the run's lock is lost, and `fence` also if it is not held."""
        self.path = run / FOLDER
        self.length = 0
        self.sent = 0
        self._run = run
        self._fence = fence
        self._check = check
        self._appended: deque[bytes] = deque()
        self._attached: dict[str, bytes] = {}
        self._sending = threading.Lock()
        self._unjoined = bytearray()
        self._small: list[Segment] = []

    def open(self) -> None:
        with self._sending:
            self.length = self.sent = end_of(stored(self._run))
            self._small, self._unjoined = [], bytearray()

    def is_disturbed(self) -> bool:
        return False

    def replace_end(self, count: int, content: bytes) -> None:
        segments = list_segments(self._run)
        kept = _chain(segments)
        while count > 0:
            last = kept.pop()
            count -= last.end - last.start
            if count < 0:
                kept.append(self._write(last.start, _read(last)[:-count]))
        # From the end, so that a reader never sees a hole.
        doomed = {each.file for each in segments} - {each.file for each in kept}
        if doomed:
            self._fence()
        for segment in sorted(segments, key=lambda each: -each.start):
            if segment.file in doomed:
                file_io.delete(segment.file)
        self.length = self.sent = end_of(kept)
        if content:
            self.append(content)
            self.sync()

    def append(self, content: bytes) -> None:
        self._check()
        self._appended.append(content)
        self.length += len(content)

    def attach(self, name: str, content: bytes) -> None:
        self._attached[name] = content

    def sync(self) -> None:
        with self._sending:
            start, content = self._next()
            if self._attached:
                self._upload_attached()
            if self.sent == start + len(content):
                return
            self.sent = (written := self._write(start, content)).end
            if not self._joins():
                self._small.append(written)
                return
            joined, self._small, self._unjoined = self._small, [], bytearray()
            for segment in joined:
                file_io.delete(segment.file)

    def _upload_attached(self) -> None:
        from concurrent.futures import ThreadPoolExecutor  # Slow to import, for a local run.

        def upload(name: str) -> None:
            context.copy().run(objects.write, self._run / name, self._attached[name])
            del self._attached[name]

        self._fence()
        context = contextvars.copy_context()
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(upload, [*self._attached]))

    def unsent(self) -> dict[str, bytes]:
        with self._sending:
            start, content = self._next()
            end = start + len(content)
            rows = {f"{FOLDER}/{_name(start, end)}": content} if end > self.sent else {}
            return self._attached | rows

    def _next(self) -> tuple[int, bytes]:
        """The object to write. It covers any earlier try, which may have landed unconfirmed."""
        while self._appended:
            self._unjoined += self._appended.popleft()
        first = self._small[0].start if self._small else self.sent
        start = first if self._joins() else self.sent
        return start, bytes(self._unjoined[start - first :])

    def _joins(self) -> bool:
        return len(self._small) + 1 >= _JOINED_COUNT or len(self._unjoined) >= _JOINED_BYTES

    def _write(self, start: int, content: bytes) -> Segment:
        end = start + len(content)
        file = self.path / _name(start, end)
        self._fence()
        objects.write(file, content)
        return Segment(start, end, file)


HistoryLog = FileLog | SegmentedLog
