"""Finding a run at a path that a user typed, and reading it while it may be at work."""

import contextlib
import os
from typing import IO, Any

from treadle.errors import StorageError
from treadle.storage.checkpoint import manifest
from treadle.storage.checkpoint.encoding import outline
from treadle.storage.checkpoint.manifest import Damaged
from treadle.storage.checkpoint.reader import StoredCheckpoint, manifest_path
from treadle.storage.fs import file_io
from treadle.storage.fs.locations import Location, is_remote
from treadle.storage.rundir import backend, history, status_file
from treadle.storage.rundir.directory import RunDirectory

HistoryRow = dict[str, Any]

_MANIFEST_START = b'{\n "format": '


def open_run(path: Location) -> RunDirectory:
    """The run at `path`, to be read only. Raises `StorageError` if there is none."""
    run = RunDirectory(path)
    if not file_io.is_folder(path):
        problem = "is a file, not a run directory" if file_io.exists(path) else "does not exist"
    elif run.status() or any(is_checkpoint(run.checkpoint_path(step)) for step in run.steps()):
        return run
    elif is_checkpoint(path):
        problem = "is one checkpoint, not a run"
    elif file_io.exists(path / status_file.NAME):
        problem = f"holds no run: its {status_file.NAME} is damaged or not Treadle's"
    else:
        problem = "holds no run" if file_io.names(path) else "is empty"
    raise StorageError(f"{path} {problem}. Pass the path that was given as Run(directory=).")


def is_checkpoint(path: Location) -> bool:
    """Whether `path` was written as a checkpoint, however damaged it is now."""
    if _starts_as_a_manifest(manifest_path(path)):
        return True
    named = path.parent.name == manifest.CHECKPOINTS and backend.STEP.fullmatch(path.name)
    return bool(named) and file_io.size(path / manifest.MODEL) is not None


def _starts_as_a_manifest(file: Location) -> bool:
    # A failure of a store is worth reporting. A file that cannot be read here is just not ours.
    with contextlib.nullcontext() if is_remote(file) else contextlib.suppress(OSError):
        if file_io.size(file):
            return file_io.read(file, first=len(_MANIFEST_START)) == _MANIFEST_START
    return False


def newest_state(run: RunDirectory, *fields: str) -> dict[str, Any]:
    """These fields of the newest manifest, without their arrays. Empty if it is damaged."""
    while steps := run.steps():
        try:
            found = StoredCheckpoint(run.checkpoint_path(steps[-1])).fields
        except Damaged:
            if run.steps()[-1:] == steps[-1:]:
                break
        else:
            return {field: outline(found[field]) for field in fields}
    return {}


def last_lines(file: IO[bytes], size: int) -> list[bytes]:
    """The whole lines in the last `size` bytes, newest first."""
    start = file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    lines = file.read(size).split(b"\n")
    if history.parse_numbers(lines[-1]) is None:
        lines.pop()
    # Unless it begins the file, the first line is only the end of one.
    return [line for line in reversed(lines[bool(start) :]) if line]
