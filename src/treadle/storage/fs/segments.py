"""A growing file in an object store, which cannot append: a chain of objects that never change.

Each is named for the bytes that it holds. Small ones are joined once, so no byte goes up more
than twice.
"""

import contextlib
import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from treadle.errors import StorageError
from treadle.storage.fs import file_io, files, objects
from treadle.storage.fs.locations import Address, Location

WHOLE = "metrics.jsonl"
"""The file on a disk. A run that was copied into a store has it there, as its first segment."""
FOLDER = "history"

_NAME = re.compile(r"(\d{15})-(\d{15})\.jsonl")
_JOINED_COUNT = 32
_JOINED_BYTES = 1 << 20
_READERS = 8
_ATTEMPTS = 5


@dataclass(frozen=True)
class Segment:
    start: int
    end: int
    file: Location
    intact: bool = True


def listed(run: Location) -> list[Segment]:
    """All segments, with those that a longer one covers and those that were cut short."""
    folder, found = run / FOLDER, []
    if isinstance(folder, Address):
        sizes = objects.entries(folder)
    else:
        names = [] if folder.is_symlink() else filter(_NAME.fullmatch, file_io.names(folder))
        sizes = {name: file_io.size(folder / name) for name in names}
    for name, size in sizes.items():
        if size is not None and (match := _NAME.fullmatch(name)):
            start, end = int(match[1]), int(match[2])
            found.append(Segment(start, end, folder / name, size == end - start))
    whole = run / WHOLE
    if size := file_io.size(files.plain_file(whole) if isinstance(whole, Path) else whole):
        found.append(Segment(0, size, whole))
    return found


def chain(segments: Sequence[Segment]) -> list[Segment]:
    """Those that make up the file, in order.

    Copying a run back to where it came from leaves an outdated `WHOLE` beside its segments.
    """
    choices = _linked(segments), _linked(pieces(segments))
    return max(choices, key=lambda linked: sum(each.end - each.start for each in linked))


def pieces(segments: Sequence[Segment]) -> list[Segment]:
    """Those that were written in a store."""
    return [each for each in segments if each.file.name != WHOLE]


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
        linked = chain(listed(run))
        wanted = [each for each in linked if last is None or each.end > end_of(linked) - last]
        file.seek(0)
        file.truncate()
        # A live run deletes segments once it has joined them.
        with contextlib.suppress(FileNotFoundError), ThreadPoolExecutor(_READERS) as pool:
            for first in range(0, len(wanted), _READERS):
                file.writelines(pool.map(_read, wanted[first : first + _READERS]))
            return
    raise StorageError(f"The history in {run} keeps changing while it is read. Try again.")


def _read(segment: Segment) -> bytes:
    if isinstance(segment.file, Address):
        return objects.read(segment.file, segment.end - segment.start)
    return files.plain_file(segment.file).read_bytes()


def _name(start: int, end: int) -> str:
    return f"{start:015d}-{end:015d}.jsonl"


class SegmentedLog:
    """A `Log`. `append` only remembers, and `sync` uploads. Two threads may call `sync`."""

    def __init__(self, run: Address, fence: Callable[[], None], check: Callable[[], None]) -> None:
        """Both functions raise if the run's lock is lost, and `fence` also if it is not held."""
        self.path = run / FOLDER
        self.length = 0
        self.sent = 0
        self._run = run
        self._fence = fence
        self._check = check
        self._appended: deque[bytes] = deque()
        self._sending = threading.Lock()
        self._unjoined = bytearray()
        self._pieces: list[Segment] = []

    def open(self) -> None:
        self.length = self.sent = end_of(chain(listed(self._run)))

    def is_disturbed(self) -> bool:
        return False

    def replace_end(self, count: int, content: bytes) -> None:
        segments = listed(self._run)
        kept = chain(segments)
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

    def sync(self) -> None:
        with self._sending:
            start, content = self._next()
            if self.sent == start + len(content):
                return
            self.sent = (written := self._write(start, content)).end
            if not self._joins():
                self._pieces.append(written)
                return
            joined, self._pieces, self._unjoined = self._pieces, [], bytearray()
            for piece in joined:
                file_io.delete(piece.file)

    def unsent(self) -> dict[str, bytes]:
        """The object that the store lacks, if any, by its path in the run."""
        with self._sending:
            start, content = self._next()
            end = start + len(content)
            return {f"{FOLDER}/{_name(start, end)}": content} if end > self.sent else {}

    def _next(self) -> tuple[int, bytes]:
        """The object to write. It covers any earlier try, which may have landed unconfirmed."""
        while self._appended:
            self._unjoined += self._appended.popleft()
        first = self._pieces[0].start if self._pieces else self.sent
        start = first if self._joins() else self.sent
        return start, bytes(self._unjoined[start - first :])

    def _joins(self) -> bool:
        return len(self._pieces) + 1 >= _JOINED_COUNT or len(self._unjoined) >= _JOINED_BYTES

    def _write(self, start: int, content: bytes) -> Segment:
        end = start + len(content)
        file = self.path / _name(start, end)
        self._fence()
        objects.write(file, content)
        return Segment(start, end, file)
