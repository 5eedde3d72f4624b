"""A growing file of lines on a disk."""

import os
from pathlib import Path

from treadle.storage import files, places, segments


class FileLog:
    """A `Log`."""

    def __init__(self, run: Path) -> None:
        self.path = run / segments.WHOLE
        self.length = 0

    def cut(self, length: int, most: int) -> tuple[int, bytes]:
        self._join_segments()
        size, dropped = places.size(self.path) or 0, b""
        self.length = self._end_of_whole_lines(min(size, length))
        if self.length < size:
            with self.path.open("rb") as file:
                file.seek(self.length)
                dropped = file.read(most)
            os.truncate(self.path, self.length)
        return self.length, dropped

    def _join_segments(self) -> None:
        """Take up the history of a run that was copied here from an object store."""
        if found := segments.pieces(segments.listed(self.path.parent)):
            with files.replacing(self.path) as file:
                segments.copy(self.path.parent, file)
            files.sync(self.path.parent)
            for segment in found:
                places.delete(segment.file)
            # Or a power cut could bring back rows that are about to be cut.
            files.sync(self.path.parent / segments.FOLDER)

    def _end_of_whole_lines(self, end: int) -> int:
        while end:
            start = max(0, end - (1 << 16))
            with self.path.open("rb") as file:
                file.seek(start)
                found = file.read(end - start).rfind(b"\n")
            if found >= 0:
                return start + found + 1
            end = start
        return 0

    def append(self, content: bytes) -> None:
        with files.explained(f"write to {self.path}"), self.path.open("ab") as file:
            # A write that failed on a full disk may have left part of a line.
            if file.tell() > self.length:
                file.truncate(self.length)
            file.write(content)
            file.flush()
            self.length = os.fstat(file.fileno()).st_size

    def sync(self) -> None:
        if self.path.exists():
            files.sync(self.path)
