"""File operations that survive a kill or a power cut."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import StorageError, UsageError


def as_path(name: str, value: Any) -> Path:
    """An absolute path, so that a later change of working directory has no effect."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise UsageError(f"{name} must be a path, not {value!r}.")
    if "://" in os.fspath(value):
        raise UsageError(f"{name} must be a path on a mounted file system, not {value!r}.")
    return Path(os.path.abspath(os.path.expanduser(value)))


def sync(path: Path) -> None:
    """Put a file's content, or a directory's entries, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a directory.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def describe(path: Path) -> dict[str, Any]:
    """A file's entry in a manifest."""
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
        return {"size": file.tell(), "sha256": checksum}


def take_lock(path: Path, busy: str, *, timeout: float = 0) -> Callable[[], None]:
    """Take the lock at `path`, or raise `busy`. Returns the function that releases it."""
    import filelock  # Slow to import, and whoever only reads never needs it.

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, timeout=timeout, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise StorageError(busy) from None
    return lock.release


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn a failure of the file system into an error that says what to do."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = (
            "Free some disk space and run the same command again: older checkpoints are intact"
            if full
            else "Check that the path is a directory that you may write to"
        )
        failure = StorageError(f"Could not {action}: {error}. {advice}.")
        failure.errno = error.errno
        raise failure from error
