"""Errors of the file system, told in terms of data files."""

from contextlib import AbstractContextManager
from pathlib import Path

from treadle.storage.fs.files import explained


def reading(path: Path) -> AbstractContextManager[None]:
    return explained(f"read {path}", "Check the path, and that you may read the file")


def writing(path: Path) -> AbstractContextManager[None]:
    return explained(f"write {path}", "Check that the disk has room, and that you may write there")
