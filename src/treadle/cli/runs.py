"""Finding a run, or a checkpoint, at a path that a user typed."""

import contextlib
from typing import Any

from treadle.errors import StorageError
from treadle.storage.checkpoint import manifest, uploads
from treadle.storage.checkpoint.encoding import outline
from treadle.storage.checkpoint.manifest import Damaged
from treadle.storage.checkpoint.reader import StoredCheckpoint
from treadle.storage.fs import file_io, files, objects
from treadle.storage.fs.locations import Location, is_remote
from treadle.storage.rundir import backend
from treadle.storage.rundir.directory import STATUS, RunDirectory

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
    elif file_io.exists(path / STATUS):
        problem = f"holds no run: its {STATUS} is damaged or not Treadle's"
    else:
        problem = "holds no run" if file_io.names(path) else "is empty"
    raise StorageError(f"{path} {problem}. Pass the path that was given as Run(directory=).")


def is_checkpoint(path: Location) -> bool:
    """Whether `path` was written as a checkpoint, however damaged it is now."""
    if _start_of_manifest(path) == _MANIFEST_START:
        return True
    named = path.parent.name == manifest.CHECKPOINTS and backend.STEP.fullmatch(path.name)
    return bool(named) and file_io.size(path / manifest.MODEL) is not None


def _start_of_manifest(path: Location) -> bytes:
    if is_remote(path):
        file = uploads.home(path) / manifest.NAME
        return objects.start_of(file, len(_MANIFEST_START)) if objects.size(file) else b""
    with contextlib.suppress(OSError), files.plain_file(path / manifest.NAME).open("rb") as own:
        return own.read(len(_MANIFEST_START))
    return b""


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
