"""Commands to a live run, and its replies, as files in `requests/`."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from treadle.storage.fs import file_io, files

FOLDER = "requests"
COMMANDS = ("validate", "checkpoint", "pause", "stop")
OURS = re.compile(rf"[0-9a-f]{{32}}\.({'|'.join(COMMANDS)}|partial|reply)")

_SECONDS_BETWEEN_LOOKS = 0.1


class ControlRequest(NamedTuple):
    id: str
    command: str

    @classmethod
    def new(cls, command: str) -> "ControlRequest":
        return cls(uuid.uuid4().hex, command)

    @classmethod
    def among(cls, names: Iterable[str]) -> list["ControlRequest"]:
        ours = (cls(*name.split(".")) for name in names if OURS.fullmatch(name))
        return [request for request in ours if request.command in COMMANDS]

    def file(self, kind: str | None = None) -> str:
        return f"{self.id}.{kind or self.command}"


class Mailbox(Protocol):
    """Either the run takes a request or its sender withdraws it, never both."""

    def post(self, request: ControlRequest) -> None: ...

    def withdraw(self, request: ControlRequest) -> bool:
        """Say whether that came in time, before the run took the request."""

    def collect(self, request: ControlRequest) -> bytes | None:
        """The reply, if it has come."""

    def has_mail(self) -> bool:
        """Cheap enough for every step."""

    def take(self) -> list[ControlRequest]:
        """The requests that are now the run's to answer."""

    def answer(self, request: ControlRequest, reply: bytes) -> None:
        """A sender that cannot be answered is no reason to stop training, so this never fails."""

    def clear(self) -> None:
        """Drop what was meant for an earlier launch."""


class FolderMailbox:
    """The run takes a request by renaming it, and the sender withdraws it by deleting it."""

    def __init__(self, directory: Path) -> None:
        self._folder = directory / FOLDER
        self._looked = -_SECONDS_BETWEEN_LOOKS

    def post(self, request: ControlRequest) -> None:
        files.refuse_link(self._folder)
        self._folder.mkdir(exist_ok=True)
        (self._folder / request.file()).touch(exist_ok=False)

    def withdraw(self, request: ControlRequest) -> bool:
        try:
            (self._folder / request.file()).unlink()
        except FileNotFoundError:
            return False
        return True

    def collect(self, request: ControlRequest) -> bytes | None:
        path = self._folder / request.file("reply")
        if (reply := file_io.read(path)) is not None:
            path.unlink(missing_ok=True)
        return reply

    def has_mail(self) -> bool:
        if (now := time.monotonic()) - self._looked < _SECONDS_BETWEEN_LOOKS:
            return False
        self._looked = now
        return bool(ControlRequest.among(self._names()))

    def take(self) -> list[ControlRequest]:
        taken = []
        for request in ControlRequest.among(self._names()):
            with contextlib.suppress(OSError):
                os.rename(self._folder / request.file(), self._folder / request.file("partial"))
                taken.append(request)
        return taken

    def answer(self, request: ControlRequest, reply: bytes) -> None:
        partial = self._folder / request.file("partial")
        with contextlib.suppress(OSError):
            # A new file, because the request may have been a link.
            partial.unlink()
            with partial.open("xb") as file:
                file.write(reply)
            os.replace(partial, self._folder / request.file("reply"))

    def clear(self) -> None:
        for name in filter(OURS.fullmatch, self._names()):
            (self._folder / name).unlink(missing_ok=True)

    def _names(self) -> list[str]:
        try:
            return [] if self._folder.is_symlink() else os.listdir(self._folder)
        except OSError:
            return []
