"""What `start_from` names: another run, one checkpoint, or a set of weights."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from treadle import frameworks
from treadle.addresses import Address, Place, as_place
from treadle.errors import StorageError, UsageError, warn
from treadle.group import Group
from treadle.learner import Learner
from treadle.storage import checkpoint, manifest, places, status_file, tensors, uploads
from treadle.storage.checkpoint import StoredCheckpoint
from treadle.storage.directory import RunDirectory


@dataclass(frozen=True)
class Weights:
    """What `weights` returns."""

    path: Place


def weights(path: str | os.PathLike[str]) -> Weights:
    """For `Run(start_from=)`: take only the weights, and start at step 0.

    `path` is a checkpoint, a run directory (its newest checkpoint) or a safetensors file, on a
    disk or at an fsspec address.
    """
    return Weights(as_place("The path of the weights", path))


def read_weights(path: Place, learner: Learner, group: Group) -> Mapping[str, Any]:
    if not group.from_main(lambda: places.size(path) is not None):
        stored = find(path, group, needed=["weights"])
        found: Mapping[str, Any] = stored.read("weights", lazily=learner.sharded)
        return found
    try:
        with places.on_disk(path) as file:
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
        name: checkpoint.from_raw(raw, kinds.get(name, usual), lazily=learner.sharded)
        for name, raw in arrays.items()
    }


def _kind(array: Any) -> str:
    framework = frameworks.owner(array)
    return framework.NAME if framework else "numpy"


def find(path: Place, group: Group, needed: Collection[str] | None = None) -> StoredCheckpoint:
    """`path` if it is a checkpoint, or its newest sound one if it is a run directory."""
    found = shared(lambda: _sound_checkpoint(path, needed), group)
    assert found is not None
    return found


def shared(choose: Callable[[], StoredCheckpoint | None], group: Group) -> StoredCheckpoint | None:
    """The checkpoint that the main process chooses and verifies, on every process."""
    chosen: StoredCheckpoint | None = None

    def choose_path() -> Place | None:
        nonlocal chosen
        chosen = choose()
        return chosen.path if chosen else None

    if (path := group.from_main(choose_path)) is None:
        return None
    seen = group._everywhere(lambda: chosen is not None or places.exists(path))
    if not all(seen):
        raise StorageError(
            f"Process {seen.index(False)} cannot see {path}. Put the run in an object store, or "
            "on a file system that all machines share, at the same path."
        )
    return chosen or StoredCheckpoint(path)


def _sound_checkpoint(path: Place, needed: Collection[str] | None) -> StoredCheckpoint:
    if places.size(path) is not None:
        raise UsageError(
            f"start_from={str(path)!r} is a file. Pass its checkpoint's directory, or "
            "treadle.weights(path) for a safetensors file."
        )
    if places.exists((uploads.home(path) if isinstance(path, Address) else path) / manifest.NAME):
        try:
            return StoredCheckpoint(path).verify(needed=needed)
        except manifest.Damaged as damage:
            raise StorageError(f"The checkpoint is damaged: {damage}. Use another.") from None
    status_file.read(path)  # A newer format may keep its checkpoints elsewhere.
    found, rejected = RunDirectory(path).newest_sound(needed)
    if found is None:
        problem = "holds no checkpoint" if places.exists(path) else "does not exist"
        raise StorageError(
            f"start_from: {path} {problem}. Pass a run directory, or one of its checkpoints/step-N."
        )
    for _, reason in rejected:
        warn(
            "checkpoint-damaged",
            f"A newer checkpoint is damaged: {reason}. Starting from {found.path.name}.",
        )
    return found
