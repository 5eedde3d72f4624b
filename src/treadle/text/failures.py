"""Errors of the file system, told in terms of data files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.errors import StorageError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    with _explained(f"read {path}", "Check the path, and that you may read the file"):
        yield


@contextmanager
def writing(path: Path) -> Iterator[None]:
    with _explained(f"write {path}", "Check that the disk has room, and that you may write there"):
        yield


@contextmanager
def _explained(action: str, advice: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        failure = StorageError(f"Could not {action}: {error.strerror or error}. {advice}.")
        failure.errno = error.errno
        raise failure from error
