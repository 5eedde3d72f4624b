"""TensorBoard's event files in an object store. Each is written once, and named for its steps."""

import contextlib
import re
import time
from collections.abc import Iterable

from treadle.sinks.trackers import event_files
from treadle.sinks.trackers.points import Points
from treadle.storage.fs import drivers, objects
from treadle.storage.fs.background import BackgroundJob
from treadle.storage.fs.locations import Address

_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.treadle\.(\d+)-(\d+)")
_SECONDS_BETWEEN_UPLOADS = 60


class EventObjects:
    """Gathers events, and uploads them while training goes on. `since` is the first step wanted."""

    def __init__(self, folder: Address, step: int, *, ours: bool) -> None:
        """Objects from `step` on are deleted if they are `ours`, and are otherwise superseded."""
        matches = filter(None, map(_NAME.fullmatch, objects.entries(folder)))
        found = sorted((int(m[1]), int(m[2]), int(m[3]), m[0]) for m in matches)
        self.since = min(step, found[-1][2]) if found else 0
        # Files are read in the order of their names, and this machine's clock may be behind.
        self._stamp = found[-1][0] if found else 0
        while ours and found and found[-1][2] >= self.since:
            _, first, _, name = found.pop()
            self.since = min(self.since, first)
            objects.delete(folder / name)
        self._folder = folder
        self._head = event_files.head(self.since)
        self._records: list[bytes] = []
        self._first = self._last = self.since
        self._uploaded = time.monotonic()
        self._background = BackgroundJob()

    def add(self, rows: Iterable[Points]) -> None:
        for points in rows:
            due = time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS
            # While the store is out, the events gather here.
            if due and points.step != self._last and not self._background.is_busy():
                self._upload()
            self._first = self._first if self._records else points.step
            self._last = points.step
            self._records.append(event_files.record(points))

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
        self._head, self._records, self._uploaded = event_files.head(None), [], time.monotonic()

        def write(_: object) -> None:
            with drivers.single_attempt() if briefly else contextlib.nullcontext():
                objects.write(self._folder / name, content)

        self._background.start(write)
