"""The mailbox of a run in an object store."""

import contextlib
import time
import uuid

from treadle.storage.fs import drivers, file_io, objects
from treadle.storage.fs.locations import Address
from treadle.storage.rundir.mailbox import FOLDER, OURS, ControlRequest

SECONDS_BETWEEN_LOOKS = 2
"""At first. Then the pauses grow."""


class StoreMailbox:
    """A `Mailbox`. Whoever first creates a request's `.partial`, run or sender, has won it."""

    def __init__(self, directory: Address) -> None:
        self._folder = directory / FOLDER
        self._looked = -float(SECONDS_BETWEEN_LOOKS)
        self._waiting: list[ControlRequest] = []
        self._taken: set[ControlRequest] = set()
        # The same at every try, so that a claim whose answer was lost is still this side's.
        self._mark = uuid.uuid4().bytes

    def post(self, request: ControlRequest) -> None:
        objects.write(self._folder / request.file(), b"\n")

    def withdraw(self, request: ControlRequest) -> bool:
        if in_time := self._claim(request):
            self._delete(request, request.command, "partial")
        return in_time

    def collect(self, request: ControlRequest) -> bytes | None:
        # It is empty for a moment in a store that writes in place.
        if reply := file_io.read(self._folder / request.file("reply")):
            self._delete(request, request.command, "reply", "partial")
        return reply or None

    def look(self) -> None:
        """Ask the store, for `has_mail`, which must not keep a step waiting."""
        if (now := time.monotonic()) - self._looked > SECONDS_BETWEEN_LOOKS / 2:
            self._looked = now
            with contextlib.suppress(OSError), drivers.single_attempt():
                found = ControlRequest.among(objects.entries(self._folder))
                self._waiting = [request for request in found if request not in self._taken]

    def has_mail(self) -> bool:
        return bool(self._waiting)

    def take(self) -> list[ControlRequest]:
        waiting, self._waiting, taken = self._waiting, [], []
        with contextlib.suppress(OSError), drivers.single_attempt():
            for request in waiting:
                if request not in self._taken and self._claim(request):
                    taken.append(request)
                    self._taken.add(request)
                    self._delete(request, request.command)
        return taken

    def _claim(self, request: ControlRequest) -> bool:
        file, claim = self._folder / request.file(), self._folder / request.file("partial")
        if objects.size(file) is None or not objects.create(claim, self._mark):
            return False
        # The other side may have won and cleared its claim in between.
        if not (won := objects.size(file) is not None):
            objects.delete(claim)
        return won

    def _delete(self, request: ControlRequest, *kinds: str) -> None:
        for kind in kinds:
            objects.delete(self._folder / request.file(kind))

    def answer(self, request: ControlRequest, reply: bytes) -> None:
        with contextlib.suppress(OSError), drivers.retrying_through(None):
            objects.write(self._folder / request.file("reply"), reply)

    def clear(self) -> None:
        for name in filter(OURS.fullmatch, objects.entries(self._folder)):
            objects.delete(self._folder / name)
        self._waiting = []
