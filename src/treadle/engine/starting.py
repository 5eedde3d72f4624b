"""What `start_from` names: another run, one checkpoint, or a set of weights."""

import hashlib
import os
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treadle.core import frameworks
from treadle.core.distributed import Group, on_every_process
from treadle.errors import StorageError, UsageError, warn
from treadle.learners.protocol import Learner
from treadle.storage.checkpoint import manifest, tensors
from treadle.storage.checkpoint.reader import StoredCheckpoint, from_raw, manifest_path
from treadle.storage.fs import file_io
from treadle.storage.fs.locations import Location, as_location
from treadle.storage.rundir import status_file
from treadle.storage.rundir.directory import RunDirectory


@dataclass(frozen=True)
class Weights:
    """What `weights` returns."""

    path: Location


def weights(path: str | os.PathLike[str]) -> Weights:
    """For `Run(start_from=)`: take only the weights, and start at step 0.

    `path` is a checkpoint, a run directory (its newest checkpoint) or a safetensors file, on a
    disk or at an fsspec address.
    """
    return Weights(as_location("The path of the weights", path))


StartFrom = Weights | Location | None


def origin(start_from: Weights | Location) -> dict[str, Any]:
    """What a run records of its `start_from`. An address may hold a secret, so it is hashed."""
    path = start_from.path if isinstance(start_from, Weights) else start_from
    name = f"the weights of {path.name}" if isinstance(start_from, Weights) else path.name
    return {"name": name, "place": _hashed(start_from), "identity": _identity(start_from)}


def other_origin(launch: Mapping[str, Any], start_from: StartFrom) -> dict[str, Any] | None:
    """The `origin`, if it is surely not the one in a stored launch, wherever that has moved."""
    old = launch.get("start_from", {})
    if start_from is None or "id" not in launch or old.get("place") == _hashed(start_from):
        return None
    new = origin(start_from)
    itself = new["identity"] is not None and new["identity"].endswith(launch["id"])
    unknown = new["identity"] is None or (old and old["identity"] is None)
    return None if itself or unknown or new["identity"] == old.get("identity") else new


def _hashed(start_from: Weights | Location) -> str:
    path, kind = (start_from.path, "w") if isinstance(start_from, Weights) else (start_from, "")
    return kind + hashlib.sha256(ascii(str(path)).encode()).hexdigest()[:16]


def _identity(start_from: Weights | Location) -> str | None:
    """A file's checksum or a run's id. None if it cannot be read, or is of format 1."""
    path, kind = (start_from.path, "w") if isinstance(start_from, Weights) else (start_from, "")
    with suppress(StorageError, UsageError, OSError), warnings.catch_warnings(action="ignore"):
        if file_io.size(path) is not None:
            with file_io.on_disk(path) as local, local.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        found = _sound_checkpoint(path, needed=()).read("launch").get("id")
        return None if found is None else f"{kind}{found}"
    return None


def read_weights(path: Location, learner: Learner, group: Group) -> Mapping[str, Any]:
    if not group.from_main(lambda: file_io.size(path) is not None):
        stored = find(path, group, needed=["weights"])
        found: Mapping[str, Any] = stored.read("weights", lazily=learner.sharded)
        return found
    try:
        with file_io.on_disk(path) as file:
            arrays = tensors.read(file)
    except ValueError as error:
        raise UsageError(
            f"{error}. Save the weights with safetensors: Treadle reads no pickle."
        ) from None
    # The file does not say whose arrays it holds, and the program may have loaded several
    # frameworks, so each array becomes what the learner has under that name.
    kinds = {name: _kind(value) for name, value in learner.snapshot().weights.items()}
    usual = next((kind for kind, _ in Counter(kinds.values()).most_common(1)), "numpy")
    return {
        name: from_raw(raw, kinds.get(name, usual), lazily=learner.sharded)
        for name, raw in arrays.items()
    }


def _kind(array: Any) -> str:
    framework = frameworks.owner(array)
    return framework.NAME if framework else "numpy"


def find(path: Location, group: Group, needed: Collection[str] | None = None) -> StoredCheckpoint:
    """`path` if it is a checkpoint, or its newest sound one if it is a run directory."""
    found = shared(lambda: _sound_checkpoint(path, needed), group)
    assert found is not None
    return found


def shared(choose: Callable[[], StoredCheckpoint | None], group: Group) -> StoredCheckpoint | None:
    """The checkpoint that the main process chooses and verifies, on every process."""
    chosen: StoredCheckpoint | None = None

    def choose_path() -> Location | None:
        nonlocal chosen
        chosen = choose()
        return chosen.path if chosen else None

    if (path := group.from_main(choose_path)) is None:
        return None
    seen = on_every_process(group, lambda: chosen is not None or file_io.exists(path))
    if not all(seen):
        raise StorageError(
            f"Process {seen.index(False)} cannot see {path}. Put the run in an object store, or "
            "on a file system that all machines share, at the same path."
        )
    return chosen or StoredCheckpoint(path)


def _sound_checkpoint(path: Location, needed: Collection[str] | None) -> StoredCheckpoint:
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
