"""A growing file of lines on a disk."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from treadle.storage.fs import file_io, files, segments


class FileLog:
    """A `Log`."""

    def __init__(self, run: Path) -> None:
        self.path = run / segments.WHOLE
        self.length = 0

    def open(self) -> None:
        self._join_segments()
        self.length = file_io.size(self.path) or 0

    def is_disturbed(self) -> bool:
        return (file_io.size(files.plain_file(self.path)) or 0) != self.length

    def replace_end(self, count: int, content: bytes) -> None:
        kept = self.length - count
        if content:
            # In one go, or a kill could leave rows that must stay only among the dropped ones.
            with self.path.open("rb") as old, files.replacing(self.path) as new:
                shutil.copyfileobj(old, new)
                new.truncate(new.seek(kept))
                new.write(content)
            files.sync(self.path.parent)
        elif count:
            files.unshare(self.path)
            os.truncate(self.path, kept)
        self.length = kept + len(content)

    def _join_segments(self) -> None:
        """Take up the history of a run that was copied here from an object store."""
        if found := segments.pieces(segments.listed(self.path.parent)):
            with files.replacing(self.path) as file:
                segments.copy(self.path.parent, file)
            files.sync(self.path.parent)
            for segment in found:
                file_io.delete(segment.file)
            # Or a power cut could bring back rows that are about to be cut.
            files.sync(self.path.parent / segments.FOLDER)

    def append(self, content: bytes) -> None:
        files.unshare(self.path)
        try:
            with self.path.open("ab") as file:
                file.write(content)
        except OSError:
            # A full disk may have taken part of a line.
            with suppress(OSError):
                os.truncate(self.path, self.length)
            raise
        self.length += len(content)

    def sync(self) -> None:
        if self.path.exists():
            files.sync(self.path)
