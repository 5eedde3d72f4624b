"""Errors of the file system, told in terms of data files."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from treadle.errors import StorageError


def reading(path: Path) -> AbstractContextManager[None]:
    return _explained(f"read {path}", "Check the path, and that you may read the file")


def writing(path: Path) -> AbstractContextManager[None]:
    return _explained(f"write {path}", "Check that the disk has room, and that you may write there")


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
