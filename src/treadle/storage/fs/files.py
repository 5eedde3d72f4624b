"""Operations on a local disk, which survive a kill or a power cut."""

import errno
import functools
import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from treadle.core.progress import measured_by
from treadle.errors import StorageError, UsageError
from treadle.storage.fs import liveness
from treadle.storage.fs.locations import as_location

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_START_BYTES = 4096
_SCRATCH_PREFIX = "treadle-scratch-"


def as_path(name: str, value: Any) -> Path:
    """As `as_location`, for what cannot be in an object store."""
    location = as_location(name, value)
    if not isinstance(location, Path):
        raise UsageError(f"{name} must be a path on a mounted file system, not {location!r}.")
    return location


def refuse_link(path: Path) -> None:
    """A run directory may be someone else's, and a link in it could lead to any file of ours."""
    if path.is_symlink():
        raise StorageError(
            f"{path} is a symbolic link, which Treadle does not follow inside a run. "
            "Put what it points to in its place, or remove it."
        )


def plain_file(path: Path) -> Path:
    """`path`, unless it is a link, which may lead anywhere, or a FIFO or device, which may hang."""
    try:
        mode = os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return path
    if stat.S_ISLNK(mode):
        raise StorageError(
            f"{path} is a symbolic link, and Treadle follows none among a run's files. If you "
            "trust it, put a copy in its place, as `cp -rL` does."
        )
    if not stat.S_ISREG(mode):
        raise StorageError(f"{path} is not a plain file, so Treadle did not make it. Remove it.")
    return path


def refuse_other_kind(path: Path, kind: str, is_kind: Callable[[bytes], object]) -> None:
    """Raise if writing a `kind` to `path` would destroy something else, judged by how it starts."""
    if path.is_file():
        with explained(f"read {path}"), path.open("rb") as file:
            start = file.read(_START_BYTES)
        if start and not is_kind(start):
            raise UsageError(
                f"{path} exists and is not {kind}, so it is left as it is. Write to another path, "
                "or delete it first."
            )


def make_folder(path: Path) -> None:
    """Make a folder and its parents, so that they outlast a power cut with what is put in them."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        # One may have the right to add to a folder and not to read it.
        with suppress(PermissionError):
            sync(path.parent)


@contextmanager
def replacing(path: Path, *, durably: bool = True) -> Iterator[IO[bytes]]:
    """A file to fill, which then replaces `path`, whole or not at all.

    Unless `durably`, a power cut may bring back the old one until its folder is synced.
    """
    make_folder(path.parent)
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    with partial.open("xb") as file:
        yield file
    sync(partial)
    os.replace(partial, path)
    if durably:
        sync(path.parent)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder for the block. Those that killed processes left are removed first."""
    for old in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        if liveness.is_alive(old.name.removeprefix(_SCRATCH_PREFIX).partition(".")[0]) is False:
            shutil.rmtree(old, ignore_errors=True)
    path, owner = tempfile.mkdtemp(prefix=f"{_SCRATCH_PREFIX}{liveness.own_id()}."), os.getpid()
    try:
        yield Path(path)
    finally:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)


def unshare(path: Path) -> None:
    """Before changing a file in place, part it from its hard links, such as `cp -al` makes."""
    if path.is_file() and path.stat().st_nlink > 1:
        # In this order, since Windows replaces no file that is open.
        with replacing(path) as own, path.open("rb") as shared:
            shutil.copyfileobj(shared, own)


def sync(path: Path) -> None:
    """Put a file's content, or a directory's entries, on the disk."""
    # Windows opens no directory, and syncs only what is open for writing.
    on_windows = sys.platform == "win32"
    if on_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a directory.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def describe(path: Path) -> tuple[int, str]:
    """A file's size and SHA-256."""
    with path.open("rb") as file:
        with measured_by(functools.partial(os.lseek, file.fileno(), 0, os.SEEK_CUR)):
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        return file.tell(), checksum


def take_lock(
    path: Path, busy: str, *, timeout: float = 0, keep_trying: Callable[[], bool] = lambda: False
) -> Callable[[], None]:
    """Take the lock at `path`, or raise `busy`. Returns the function that releases it.

    `keep_trying` is asked after each `timeout`.
    """
    import filelock  # Slow to import, and whoever only reads never needs it.

    make_folder(path.parent)
    refuse_link(path)
    lock = filelock.FileLock(path, timeout=timeout, thread_local=False)
    while True:
        try:
            lock.acquire()
            return lock.release
        except filelock.Timeout:
            if not keep_trying():
                break
        except NotImplementedError:
            raise StorageError(
                f"The file system of {path} has no flock, which filelock {filelock.__version__} "
                "needs. Run `pip install --upgrade filelock`, or use another directory."
            ) from None
    # Without `flock`, the library takes the file's existence for the lock.
    if is_locked(path) is None:
        busy += f" Here a lock can outlast a kill, so if nothing is running, delete {path}."
    raise StorageError(busy)


def is_locked(path: Path) -> bool | None:
    """None if there is no telling. It changes nothing."""
    try:
        import fcntl  # Windows lacks it, and nothing else here needs it.

        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except (ImportError, OSError):
        return None
    return False


@contextmanager
def explained(action: str, advice: str | None = None) -> Iterator[None]:
    """Turn a failure of the file system into an error that says what to do.

    With no `advice`, it is that for a run's directory, and the error names the file.
    """
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        cause = error.strerror if advice and error.strerror else error
        advice = advice or (
            "Free some disk space and run the same command again: older checkpoints are intact"
            if error.errno in NO_ROOM
            else "Check that the path is a directory that you may write to"
        )
        failure = StorageError(f"Could not {action}: {cause}. {advice}.")
        failure.errno = error.errno
        raise failure from error
