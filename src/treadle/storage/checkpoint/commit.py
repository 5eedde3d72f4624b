"""Making a checkpoint appear, and disappear, whole or not at all.

A checkpoint is written under a hidden name beside its own, and renamed once it is on the disk.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.core.distributed import Group, on_every_process
from treadle.errors import StorageError
from treadle.storage.checkpoint import manifest, tensors
from treadle.storage.checkpoint.schema import FileEntry
from treadle.storage.checkpoint.snapshot import BeforeCommit, Snapshot
from treadle.storage.fs import files
from treadle.storage.fs.locations import is_plain_name

LEFTOVER = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{12}\.(?P<kind>partial|replaced)")


def hidden(path: Path, kind: str = "partial") -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.{kind}")


@contextmanager
def single_file(path: Path) -> Iterator[Path]:
    """A hidden path to fill, which replaces `path` unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = hidden(path)
    try:
        yield partial
        files.sync(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write(snapshot: Snapshot, path: Path, group: Group, before_commit: BeforeCommit) -> None:
    """Write the snapshot to `path`. A checkpoint that is there stays until the new one is whole.

    Each process of `group` writes its own files, and then the main one commits them all.
    """

    def prepare() -> Path:
        files.make_folder(path.parent)
        (partial := hidden(path)).mkdir()
        return partial

    def write_own() -> dict[str, FileEntry]:
        return {name: write_arrays(partial / name, a) for name, a in snapshot.own_files().items()}

    def commit() -> None:
        listed = {name: entry for own in written for name, entry in own.items()}
        fields = {**snapshot.fields, "files": {**before_commit(listed), **listed}}
        (partial / manifest.NAME).write_bytes(manifest.to_bytes(fields))
        files.sync(partial / manifest.NAME)
        files.sync(partial)
        if os.path.lexists(path):
            if path.is_symlink() or not path.is_dir():
                raise in_the_way(path)
            os.rename(path, replaced)
        os.rename(partial, path)
        files.sync(path.parent)

    partial, replaced = group.from_main(prepare), hidden(path, "replaced")
    try:
        written = on_every_process(group, write_own)
        group.from_main(commit)
    finally:
        if group.rank == 0:
            clear_leftovers(path.parent, [partial.name, replaced.name])


def in_the_way(path: Path) -> StorageError:
    return StorageError(f"{path} is not a checkpoint, and the run needs its name. Move it away.")


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> FileEntry:
    """Put a tensor file on the disk, and return its entry for the manifest."""
    tensors.write(path, arrays)
    files.sync(path)
    return FileEntry(*files.describe(path))


def remove(path: Path) -> None:
    """Delete a checkpoint, unless someone has put files of their own in it."""
    if not path.is_symlink() and not _foreign(path):
        doomed = hidden(path)
        os.rename(path, doomed)
        # Or a power cut could bring it back, under its own name, with files missing.
        files.sync(path.parent)
        _discard(doomed)


def clear_leftovers(folder: Path, names: Iterable[str], only: str | None = None) -> None:
    """Finish or undo what a kill interrupted among these `names`, for one checkpoint or for all."""
    for name in sorted(names):
        match, entry = LEFTOVER.fullmatch(name), folder / name
        if match is None or only not in (None, match["name"]):
            continue
        # A name of dots would be this folder's, or its parent's.
        if entry.is_symlink() or not entry.is_dir() or not is_plain_name(match["name"]):
            continue
        original = folder / match["name"]
        if match["kind"] == "replaced":
            if not original.exists():
                os.rename(entry, original)
                files.sync(folder)
                continue
            files.refuse_link(original)
            # The kill may have come before its replacement's name was on the disk.
            files.sync(folder)
            for foreign in _foreign(entry):
                os.rename(foreign, original / foreign.name)
                files.sync(original)
            # Once a part of it is gone, it must never be taken for one to bring back.
            entry = entry.rename(hidden(original))
        _discard(entry)


def _discard(folder: Path) -> None:
    """NFS keeps a file that a reader has open. That is for the next clean-up, and ends no run."""
    shutil.rmtree(folder, ignore_errors=True)


def _foreign(checkpoint: Path) -> list[Path]:
    return [entry for entry in checkpoint.iterdir() if not manifest.OWN_FILE.fullmatch(entry.name)]
