"""Finding a run, or a checkpoint, at a path that a user typed."""

from pathlib import Path
from typing import Any

from treadle.errors import StorageError
from treadle.storage import manifest
from treadle.storage.directory import STATUS, RunDirectory
from treadle.storage.encoding import outline
from treadle.storage.manifest import Damaged


def open_run(path: Path) -> RunDirectory:
    """The run at `path`, to be read only. Raises `StorageError` if there is none."""
    run = RunDirectory(path)
    if not path.exists():
        problem = "does not exist"
    elif not path.is_dir():
        problem = "is a file, not a run directory"
    elif run.status() or any(is_checkpoint(run.checkpoint_path(step)) for step in run.steps()):
        return run
    elif is_checkpoint(path):
        problem = "is one checkpoint, not a run"
    elif (path / STATUS).exists():
        problem = f"holds no run: its {STATUS} is damaged or not Treadle's"
    else:
        problem = "holds no run" if any(path.iterdir()) else "is empty"
    raise StorageError(f"{path} {problem}. Pass the path that was given as Run(directory=).")


def is_checkpoint(path: Path) -> bool:
    """Whether `path` was written as a checkpoint, however damaged it is now."""
    try:
        with (path / manifest.NAME).open("rb") as file:
            if file.read(13) == b'{\n "format": ':
                return True
    except OSError:
        pass
    named = path.parent.name == "checkpoints" and RunDirectory(path.parent.parent).manages(path)
    return named and (path / manifest.MODEL).is_file()


def newest_state(run: RunDirectory, *fields: str) -> dict[str, Any]:
    """These fields of the newest manifest, without their arrays. Empty if it is damaged."""
    while steps := run.steps():
        try:
            found = manifest.read(run.checkpoint_path(steps[-1]))
        except Damaged:
            if run.steps()[-1:] == steps[-1:]:
                break
        else:
            return {field: outline(found[field]) for field in fields}
    return {}
