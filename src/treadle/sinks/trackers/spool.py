"""Messages from one process to another, which never make the sender wait."""

import json
import os
import tempfile
from collections.abc import Iterator
from typing import Any

_READ_BYTES = 1 << 20


class Spool:
    """Lines of JSON in a file with no name. One process adds to it, and one reads it."""

    def __init__(self, descriptor: int | None = None) -> None:
        # Open for as long as the spool lives.
        self._file = (
            tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if descriptor is None
            else os.fdopen(descriptor, "r+b", buffering=0)
        )
        self.descriptor = self._file.fileno()
        self._position = 0
        self._partial = b""

    def add(self, message: Any) -> None:
        line = json.dumps(message).encode() + b"\n"
        while line:
            line = line[os.write(self.descriptor, line) :]

    def unread(self) -> Iterator[Any]:
        """The messages that have arrived whole since the last call."""
        return map(json.loads, self.unread_lines())

    def unread_lines(self) -> Iterator[bytes]:
        # The file's own position is shared with the sender, so the reader keeps another.
        while chunk := os.pread(self.descriptor, _READ_BYTES, self._position):
            self._position += len(chunk)
            *lines, self._partial = (self._partial + chunk).split(b"\n")
            yield from lines

    def unfinished_line(self) -> bytes:
        return self._partial

    def ends_with(self, message: Any) -> bool:
        line = b"\n" + json.dumps(message).encode() + b"\n"
        start = max(os.fstat(self.descriptor).st_size - len(line), 0)
        return os.pread(self.descriptor, len(line), start) == line

    def rewind(self) -> None:
        self._position, self._partial = 0, b""

    def close(self) -> None:
        self._file.close()
