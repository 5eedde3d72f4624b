"""Local room for files on their way to or from an object store."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from treadle.storage.fs import liveness

_PREFIX = "treadle-scratch-"


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    """A private folder for the block. Those that killed processes left are removed first."""
    for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        if liveness.is_alive(old.name.removeprefix(_PREFIX).partition(".")[0]) is False:
            shutil.rmtree(old, ignore_errors=True)
    path, owner = tempfile.mkdtemp(prefix=f"{_PREFIX}{liveness.own_mark()}."), os.getpid()
    try:
        yield Path(path)
    finally:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)
