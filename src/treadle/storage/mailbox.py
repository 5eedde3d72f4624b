"""Commands to a live run, and its replies, as files in `requests/`.

A request is named `<id>.<command>`. The run takes it by renaming, and the sender withdraws it by
deleting, so exactly one of them wins.
"""

import contextlib
import json
import os
import re
import time
import uuid
from pathlib import Path
from typing import Any

COMMANDS = ("validate", "checkpoint", "pause", "stop")

_OURS = re.compile(rf"[0-9a-f]{{32}}\.({'|'.join(COMMANDS)}|partial|reply)")
_SECONDS_BETWEEN_LOOKS = 0.1


class Mailbox:
    def __init__(self, directory: Path) -> None:
        self._folder = directory / "requests"
        self._looked = -_SECONDS_BETWEEN_LOOKS

    def post(self, command: str) -> Path:
        self._folder.mkdir(exist_ok=True)
        request = self._folder / f"{uuid.uuid4().hex}.{command}"
        request.touch()
        return request

    def withdraw(self, request: Path) -> bool:
        """Say whether that came in time, before the run took the request."""
        try:
            request.unlink()
        except FileNotFoundError:
            return False
        return True

    def collect(self, request: Path) -> dict[str, Any] | None:
        """The reply, if it has come."""
        path = request.with_suffix(".reply")
        if not path.exists():
            return None
        reply: dict[str, Any] = json.loads(path.read_bytes())
        path.unlink(missing_ok=True)
        return reply

    def has_mail(self) -> bool:
        """Cheap enough for every step: the folder is read a few times a second at most."""
        if (now := time.monotonic()) - self._looked < _SECONDS_BETWEEN_LOOKS:
            return False
        self._looked = now
        return any(path.suffix[1:] in COMMANDS for path in self._ours())

    def take(self) -> list[Path]:
        """The requests that are now the run's to answer."""
        taken = []
        for request in self._ours():
            if request.suffix[1:] in COMMANDS:
                with contextlib.suppress(OSError):
                    os.rename(request, request.with_suffix(".partial"))
                    taken.append(request)
        return taken

    def answer(self, request: Path, reply: str) -> None:
        # A sender that cannot be answered is no reason to stop training.
        with contextlib.suppress(OSError):
            request.with_suffix(".partial").write_text(reply)
            os.replace(request.with_suffix(".partial"), request.with_suffix(".reply"))

    def clear(self) -> None:
        """Drop what was meant for an earlier launch."""
        for path in self._ours():
            path.unlink(missing_ok=True)

    def _ours(self) -> list[Path]:
        try:
            return [path for path in self._folder.iterdir() if _OURS.fullmatch(path.name)]
        except OSError:
            return []
