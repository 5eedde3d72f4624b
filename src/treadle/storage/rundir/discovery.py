"""Finding what a path holds to start from: a run, one checkpoint, or a safetensors file."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from treadle.core import frameworks
from treadle.core.distributed import Group, on_every_process
from treadle.errors import StorageError, UsageError, warn
from treadle.storage.checkpoint import manifest, tensors
from treadle.storage.checkpoint.reader import StoredCheckpoint, from_raw, manifest_path
from treadle.storage.fs import file_io, files
from treadle.storage.fs.locations import Location
from treadle.storage.rundir import status_file
from treadle.storage.rundir.directory import RunDirectory


def find_checkpoint(
    path: Location, group: Group, needed: Collection[str] | None = None
) -> StoredCheckpoint:
    """`path` if it is a checkpoint, or its newest sound one if it is a run directory."""
    found = broadcast_checkpoint(lambda: _valid_checkpoint(path, needed), group)
    assert found is not None
    return found


def broadcast_checkpoint(
    choose: Callable[[], StoredCheckpoint | None], group: Group
) -> StoredCheckpoint | None:
    """The checkpoint that the main process chooses and verifies, on every process."""
    chosen = functools.cache(choose)
    if (path := group.from_main(lambda: found.path if (found := chosen()) else None)) is None:
        return None
    seen = on_every_process(group, lambda: group.rank == 0 or file_io.exists(path))
    if not all(seen):
        raise StorageError(
            f"Process {seen.index(False)} cannot see {path}. Put the run in an object store, or "
            "on a file system that all machines share, at the same path."
        )
    return chosen() if group.rank == 0 else StoredCheckpoint(path)


def _valid_checkpoint(path: Location, needed: Collection[str] | None) -> StoredCheckpoint:
    if file_io.size(path) is not None:
        raise UsageError(
            f"start_from={str(path)!r} is a file. Pass its checkpoint's directory, or "
            "treadle.weights(path) for a safetensors file."
        )
    if file_io.exists(manifest_path(path)):
        try:
            return StoredCheckpoint(path).verify(needed=needed)
        except manifest.Damaged as damage:
            raise StorageError(f"The checkpoint is damaged: {damage}. Use another.") from None
    status_file.read(path)  # A newer format may keep its checkpoints elsewhere.
    found, rejected = RunDirectory(path).newest_valid(needed)
    if found is None:
        problem = "holds no checkpoint" if file_io.exists(path) else "does not exist"
        raise StorageError(
            f"start_from: {path} {problem}. Pass a run directory, or one of its checkpoints/step-N."
        )
    for _, reason in rejected:
        warn(
            "checkpoint-damaged",
            f"A newer checkpoint is damaged: {reason}. Starting from {found.path.name}.",
        )
    return found


def identity_of(path: Location, prefix: str = "") -> str | None:
    """A file's checksum, or `prefix` and a run's id. None if it cannot be read, or has none."""
    with suppress(StorageError, UsageError, OSError), warnings.catch_warnings(action="ignore"):
        if file_io.size(path) is not None:
            with file_io.on_disk(path) as local:
                return files.describe(local)[1]
        found = _valid_checkpoint(path, needed=()).read("launch").get("id")
        return None if found is None else f"{prefix}{found}"
    return None


def read_weights(
    path: Location, group: Group, current: Callable[[], Mapping[str, Any]], *, lazily: bool
) -> Mapping[str, Any]:
    """The weights at `path`. `current` returns the model's own, which a bare file needs."""
    if not group.from_main(lambda: file_io.size(path) is not None):
        stored = find_checkpoint(path, group, needed=["weights"])
        found: Mapping[str, Any] = stored.read("weights", lazily=lazily)
        return found
    try:
        with file_io.on_disk(path) as file:
            arrays = tensors.read(file)
    except ValueError as error:
        raise UsageError(
            f"{error}. Save the weights with safetensors: Treadle reads no pickle."
        ) from None
    # The file does not say whose arrays it holds, and the program may have loaded several
    # frameworks, so each array becomes what the model has under that name.
    kinds = {name: getattr(frameworks.owner(v), "NAME", "numpy") for name, v in current().items()}
    usual = next((kind for kind, _ in Counter(kinds.values()).most_common(1)), "numpy")
    return {
        name: from_raw(raw, kinds.get(name, usual), lazily=lazily) for name, raw in arrays.items()
    }
