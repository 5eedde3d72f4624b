"""Telling that a path still leads to a launch's own directory, and that no copy shares its files.

A lock belongs to a file and not to a path, so it does not notice a directory that was replaced.
"""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from treadle.errors import StorageError
from treadle.storage.fs import file_io, files
from treadle.storage.rundir import status_file

NAME = ".owner"
_MOST_BYTES = 1 << 13


class Ownership:
    """In a run, `.owner` names the launch at work. In linked checkpoints, it names the run."""

    def __init__(self, run: Path, checkpoints: Path) -> None:
        self._run = run
        self._checkpoints = checkpoints
        self._file = run / NAME
        self._token = uuid.uuid4().hex.encode()
        self._claim: bytes | None = None

    def reset(self) -> None:
        """Called with the lock just taken. It changes nothing."""
        self._claim = None
        self.owns_link()

    def last_claim(self) -> bytes:
        return _read(self._file)

    def claim(self) -> None:
        if self._run.is_dir():
            inode = self._run.stat().st_ino
            if self._is_linked():
                owner = b"%d %b" % (inode, os.fsencode(self._run.resolve()))
                _write(self._checkpoints / NAME, owner)
            self._claim = b"%b %d" % (self._token, inode)
            _write(self._file, self._claim)

    def holds(self) -> bool:
        """A copy has the claim's text, in a folder of another number."""
        if not self._run.is_dir():
            return False
        here = b"%b %d" % (self._token, self._run.stat().st_ino)
        return self._claim is None or _read(self._file) == here == self._claim

    def unshare_lock(self) -> None:
        """A copy made of hard links would keep its original out, and be kept out by it."""
        lock = self._run / file_io.LOCK
        with suppress(OSError):
            if files.plain_file(lock).stat().st_nlink > 1:
                worked_here = _read(self._file).endswith(b" %d" % self._run.stat().st_ino)
                if not (worked_here and files.is_locked(lock) is not False):
                    lock.unlink()

    def check_link(self) -> None:
        """A link may put the checkpoints on another disk, but may not reach another run's."""
        if self._checkpoints.is_symlink():
            beside = self._checkpoints.resolve().parent
            if beside != self._run.resolve() and (beside / status_file.NAME).exists():
                raise self._shared_with(beside)

    def _is_linked(self) -> bool:
        return self._checkpoints.is_symlink() and self._checkpoints.is_dir()

    def owns_link(self) -> bool:
        """False if linked checkpoints do not name this run. Raises if another one has them."""
        if not self._is_linked():
            return True
        inode, _, path = _read(self._checkpoints / NAME).partition(b" ")
        other = Path(os.fsdecode(path))
        has_them = other.is_absolute() and _same(other / self._checkpoints.name, self._checkpoints)
        if has_them and not _same(other, self._run):
            raise self._shared_with(other)
        # A move within a disk keeps the folder's number, and a copy does not.
        return inode == b"%d" % self._run.stat().st_ino

    def _shared_with(self, other: Path) -> StorageError:
        return StorageError(
            f"{self._checkpoints} is a symbolic link to the checkpoints of another run, {other}, "
            "which this one would delete. Put a copy in the link's place, as `cp -rL` does, or "
            "use a new directory with start_from=."
        )


def _same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except (OSError, ValueError):
        return False


def _read(path: Path) -> bytes:
    return file_io.read(path, first=_MOST_BYTES) or b""


def _write(path: Path, content: bytes) -> None:
    """As a new file, since the old one may be hard-linked."""
    if _read(path) == content:
        return
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        file.write(content)
