"""Making a checkpoint appear in an object store, and disappear, whole or not at all.

A checkpoint exists while its manifest does, so that is written last and deleted first. One that
replaces another is first put whole in `.next/` inside it, which stands in until it is in place.
"""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from treadle.core.distributed import Group, on_every_process
from treadle.core.frameworks import RawArray
from treadle.storage.checkpoint import manifest, tensors
from treadle.storage.checkpoint.schema import FileEntry
from treadle.storage.checkpoint.snapshot import BeforeCommit, Snapshot
from treadle.storage.fs import files, objects
from treadle.storage.fs.locations import Address

NEXT = ".next"
UNFINISHED = ".treadle-unfinished"
"""It tells the files of an upload that was cut short from someone's own of the same names."""
OWN_OBJECT = re.compile(rf"({re.escape(NEXT)}/)?({manifest.OWN_FILE.pattern})")


def is_committed(sizes: Mapping[str, int]) -> bool:
    """Whether the objects in a folder, by relative path, include a manifest.

    A store that writes in place shows an empty one between opening and filling it.
    """
    return bool(sizes.get(manifest.NAME) or sizes.get(f"{NEXT}/{manifest.NAME}"))


def home(path: Address) -> Address:
    """The folder that holds the files of the checkpoint at `path` just now."""
    stands_in = not objects.size(path / manifest.NAME) and objects.size(path / NEXT / manifest.NAME)
    return path / NEXT if stands_in else path


def write(
    snapshot: Snapshot,
    path: Address,
    group: Group,
    before_commit: BeforeCommit,
    fence: Callable[[], None] = lambda: None,
) -> None:
    """As `commit.write`. The main process calls `fence`, which may raise, before each stage."""
    local = Path()

    def write_own() -> dict[str, FileEntry]:
        nonlocal local
        local = stack.enter_context(files.scratch_folder())
        return {name: _write_local(local / name, a) for name, a in snapshot.own_files().items()}

    def is_taken() -> bool:
        fence()
        return bool(objects.size(path / manifest.NAME))

    def withdraw(folder: Address) -> None:
        fence()
        objects.delete(folder / manifest.NAME)

    def upload_own(folder: Address) -> None:
        for name in written[group.rank]:
            objects.upload(local / name, folder / name)

    def commit(folder: Address) -> None:
        content = manifest.to_bytes(
            {**snapshot.fields, "files": {**before_commit(listed), **listed}}
        )
        fence()
        objects.write(folder / manifest.NAME, content)

    def tidy() -> None:
        if stale := own_objects(path).keys() - {manifest.NAME, *listed}:
            fence()
            delete(path, stale)

    with ExitStack() as stack:
        written = on_every_process(group, write_own)
        listed = {name: entry for own in written for name, entry in own.items()}
        replacing = group.from_main(is_taken)
        for folder in (path / NEXT, path) if replacing else (path,):
            if replacing:
                group.from_main(partial(withdraw, folder))
            on_every_process(group, partial(upload_own, folder))
            group.from_main(partial(commit, folder))
    group.from_main(tidy)


def write_arrays(file: Address, arrays: Mapping[str, RawArray]) -> FileEntry:
    """Put a tensor file in the store, and return its entry for the manifest."""
    with files.scratch_folder() as local:
        entry = _write_local(local / file.name, arrays)
        objects.upload(local / file.name, file)
    return entry


def _write_local(path: Path, arrays: Mapping[str, RawArray]) -> FileEntry:
    with files.explained(f"write to the temporary folder {path.parent.parent}"):
        tensors.write(path, arrays)
        return FileEntry(*files.describe(path))


def own_objects(path: Address) -> dict[str, int]:
    """The sizes of the objects at `path` that have the names of a checkpoint's."""
    found = objects.entries(path)
    if NEXT in found:
        found |= {f"{NEXT}/{name}": size for name, size in objects.entries(path / NEXT).items()}
    return {k: size for k, size in found.items() if size is not None and OWN_OBJECT.fullmatch(k)}


def delete(path: Address, names: Collection[str]) -> None:
    """Delete these objects of a checkpoint. The manifests go first."""
    for name in sorted(names, key=lambda name: (not name.endswith(manifest.NAME), name)):
        objects.delete(path / name)
    if any(name.startswith(NEXT) for name in names):
        objects.prune(path / NEXT)
