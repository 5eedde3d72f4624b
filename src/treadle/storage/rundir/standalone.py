"""Checkpoints at paths of the user's own, which no run manages."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from treadle.core.distributed import Group
from treadle.errors import UsageError
from treadle.storage.checkpoint import commit, manifest, uploads
from treadle.storage.checkpoint.reader import StoredCheckpoint
from treadle.storage.checkpoint.snapshot import Snapshot
from treadle.storage.fs import file_io, objects
from treadle.storage.fs.locations import Address, Location, as_location, is_remote
from treadle.storage.rundir.directory import RunDirectory

# It tells the files of an upload that was cut short from someone's own files of the same names.
_UNFINISHED = ".treadle-unfinished"


def checked_path(given: Any, directory: RunDirectory | None, group: Group) -> Location:
    """The place that `given` names, unless saving there would destroy what is not a checkpoint."""
    path = as_location("A checkpoint's path", given)
    if isinstance(path, Path):
        # A link to a checkpoint stays a link.
        path = path.resolve() if path.is_symlink() else path
    if directory and directory.manages(path):
        raise UsageError(f"{path} belongs to the run. Save to another path, or give none.")
    if isinstance(path, Path) and Path.cwd().is_relative_to(path):
        raise UsageError(f"Saving would replace the working directory {path}. Name a new folder.")
    if not group.from_main(lambda: _is_free(path)):
        raise UsageError(f"{path} exists and is not a checkpoint. Save to another path.")
    return path


def write(snapshot: Snapshot, path: Location, group: Group, go_on: Callable[[], None]) -> None:
    """`go_on` may raise, to give the checkpoint up before it takes effect."""

    def before_commit(listed: Mapping[str, Any]) -> Mapping[str, Any]:
        go_on()
        return {}

    if is_remote(path):
        group.from_main(lambda: objects.write(path / _UNFINISHED, b"\n"))
        uploads.write(snapshot, path, group, before_commit)
        group.from_main(lambda: _finish(path))
    else:
        beside = path.parent
        group.from_main(lambda: commit.clear_leftovers(beside, file_io.names(beside), path.name))
        commit.write(snapshot, path, group, before_commit)


def _finish(path: Address) -> None:
    objects.abort_uploads(path, lambda name: uploads.OWN_OBJECT.fullmatch(name) is not None)
    objects.delete(path / _UNFINISHED)


def _is_free(path: Location) -> bool:
    if file_io.exists(path) and not file_io.is_folder(path):
        return False
    names = file_io.names(path)
    if _UNFINISHED in names or not any(map(manifest.OWN_FILE.fullmatch, names)):
        return True
    try:
        StoredCheckpoint(path)
    except manifest.Damaged:
        return False
    return True
