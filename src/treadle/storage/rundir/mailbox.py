"""Commands to a live run, and its replies, as files in `requests/`.

Either the run takes a request or its sender withdraws it, never both.
"""

import contextlib
import math
import os
import re
import struct
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from treadle.storage.fs import drivers, file_io, files, objects
from treadle.storage.fs.locations import Address

_FOLDER = "requests"
_COMMANDS = ("validate", "checkpoint", "pause", "stop", "scale-lr")
# A request's name says it all, so that no request is ever half written. A factor follows the id.
_OWN_FILE = re.compile(rf"[0-9a-f]{{32}}(-[0-9a-f]{{16}})?\.({'|'.join(_COMMANDS)}|partial|reply)")

STORE_POLL_SECONDS = 2
"""At first. Then the pauses grow."""
_DISK_POLL_SECONDS = 0.1


class ControlRequest(NamedTuple):
    id: str
    command: str

    @classmethod
    def new(cls, command: str, factor: float | None = None) -> "ControlRequest":
        suffix = "" if factor is None else f"-{struct.pack('>d', factor).hex()}"
        return cls(uuid.uuid4().hex + suffix, command)

    @property
    def factor(self) -> float:
        packed = bytes.fromhex(self.id.partition("-")[2])
        return float(struct.unpack(">d", packed)[0]) if packed else math.nan

    @classmethod
    def among(cls, names: Iterable[str]) -> list["ControlRequest"]:
        ours = (cls(*name.split(".")) for name in names if _OWN_FILE.fullmatch(name))
        return [request for request in ours if request.command in _COMMANDS]

    def file(self, kind: str | None = None) -> str:
        return f"{self.id}.{kind or self.command}"


class LocalMailbox:
    """The run takes a request by renaming it, and the sender withdraws it by deleting it."""

    def __init__(self, directory: Path) -> None:
        self._folder = directory / _FOLDER
        self._polled_at = -_DISK_POLL_SECONDS

    def post(self, request: ControlRequest) -> None:
        files.refuse_link(self._folder)
        self._folder.mkdir(exist_ok=True)
        (self._folder / request.file()).touch(exist_ok=False)

    def withdraw(self, request: ControlRequest) -> bool:
        """Say whether that came in time, before the run took the request."""
        try:
            (self._folder / request.file()).unlink()
        except FileNotFoundError:
            return False
        return True

    def collect(self, request: ControlRequest) -> bytes | None:
        """The reply, if it has come."""
        path = self._folder / request.file("reply")
        if (reply := file_io.read(path)) is not None:
            path.unlink(missing_ok=True)
        return reply

    def has_mail(self) -> bool:
        """Cheap enough for every step."""
        if (now := time.monotonic()) - self._polled_at < _DISK_POLL_SECONDS:
            return False
        self._polled_at = now
        return bool(ControlRequest.among(self._names()))

    def take(self) -> list[ControlRequest]:
        """The requests that are now the run's to answer."""
        taken = []
        for request in ControlRequest.among(self._names()):
            with contextlib.suppress(OSError):
                os.rename(self._folder / request.file(), self._folder / request.file("partial"))
                taken.append(request)
        return taken

    def answer(self, request: ControlRequest, reply: bytes) -> None:
        """A sender that cannot be answered is no reason to stop training, so this never fails."""
        partial = self._folder / request.file("partial")
        with contextlib.suppress(OSError):
            # A new file, because the request may have been a link.
            partial.unlink()
            with partial.open("xb") as file:
                file.write(reply)
            os.replace(partial, self._folder / request.file("reply"))

    def clear(self) -> None:
        """Drop what was meant for an earlier launch."""
        for name in filter(_OWN_FILE.fullmatch, self._names()):
            (self._folder / name).unlink(missing_ok=True)

    def _names(self) -> list[str]:
        try:
            return [] if self._folder.is_symlink() else os.listdir(self._folder)
        except OSError:
            return []


class ObjectStoreMailbox:
    """As `LocalMailbox`. Whoever first creates a request's `.partial`, run or sender, wins it."""

    def __init__(self, directory: Address) -> None:
        self._folder = directory / _FOLDER
        self._polled_at = -float(STORE_POLL_SECONDS)
        self._waiting: list[ControlRequest] = []
        self._taken: set[ControlRequest] = set()
        # The same at every try, so that a claim whose answer was lost is still this side's.
        self._token = uuid.uuid4().bytes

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

    def poll(self) -> None:
        """Ask the store, for `has_mail`, which must not keep a step waiting."""
        if (now := time.monotonic()) - self._polled_at > STORE_POLL_SECONDS / 2:
            self._polled_at = now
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
        if objects.size(file) is None or not objects.create(claim, self._token):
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
        for name in filter(_OWN_FILE.fullmatch, objects.entries(self._folder)):
            objects.delete(self._folder / name)
        self._waiting = []


Mailbox = LocalMailbox | ObjectStoreMailbox
