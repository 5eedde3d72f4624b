"""A checkpoint's weights as bytes, with no framework, while a live run may be deleting it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Struct

from treadle.core.frameworks import RawArray
from treadle.errors import StorageError
from treadle.storage.checkpoint import manifest, tensors
from treadle.storage.checkpoint.manifest import Damaged
from treadle.storage.checkpoint.reader import FrozenCache, StoredCheckpoint, manifest_path
from treadle.storage.fs import file_io
from treadle.storage.fs.locations import Location, is_remote
from treadle.storage.rundir.directory import RunDirectory

T = TypeVar("T")

_ATTEMPTS = 10


class CheckpointVanished(StorageError):
    """The run deleted or replaced a checkpoint while it was being read."""


class StoredTensor(Struct, frozen=True):
    """One array, in the shards that were stored. They stay readable if their files are deleted."""

    dtype: str
    shape: tuple[int, ...]
    shards: list[tensors.ArrayShard]

    def whole(self) -> RawArray:
        return tensors.region(self.shards, [0] * len(self.shape), self.shape, self.dtype)


class StoredWeights(Struct, frozen=True):
    """The model by its own names. Tied names hold the same `StoredTensor`.

    What is not one dense array, such as a module's extra state, is JSON with tensors inside.
    """

    step: int
    named: dict[str, Any]
    entry: Any = None
    """That of the learner's state which was asked for, if it is there."""


def read(
    path: Location,
    cache: FrozenCache | None = None,
    *,
    everything: bool = False,
    entry: str | None = None,
) -> StoredWeights:
    """Check a checkpoint and map its weights. Raises `Damaged` or `CheckpointVanished`.

    With one `cache` for the checkpoints of a run, its frozen weights are checked once.
    From a store only the weights are downloaded and checked, unless `everything` is asked for.
    """
    version = _version(path)
    try:
        stored = StoredCheckpoint(path).verify(cache, needed=None if everything else ["weights"])
        seen: dict[Any, StoredTensor] = {}
        with stored.explain_errors():
            named = {name: _mapped(w, stored, seen) for name, w in stored.fields["weights"].items()}
        found = None if entry is None else stored.read_entry("learner", entry)
    except OSError:
        _check_unmoved(path, version)
        raise
    _check_unmoved(path, version)
    return StoredWeights(stored.header.step, named, found)


def chosen(choose: Callable[[], list[Location]], entry: str | None = None) -> list[StoredWeights]:
    """The weights of the checkpoints that `choose` names. It is asked again if one vanishes."""
    cache: FrozenCache = {}
    try:
        return retrying(lambda: [read(path, cache, entry=entry) for path in choose()])
    except Damaged as damage:
        raise StorageError(
            f"A checkpoint is damaged: {damage}. `treadle verify` lists those that are sound."
        ) from None


def retrying(attempt: Callable[[], T]) -> T:
    """Call it again while it raises `CheckpointVanished`."""
    for _ in range(_ATTEMPTS):
        with suppress(CheckpointVanished):
            return attempt()
    raise StorageError(
        "The run deletes its checkpoints faster than they can be read. "
        "Pause it, or give it a larger `keep`."
    )


def newest(run: RunDirectory, count: int = 1, entry: str | None = None) -> list[StoredWeights]:
    """The weights of the `count` newest checkpoints or of all there are, oldest first."""
    return chosen(lambda: [run.checkpoint_path(step) for step in run.steps()[-count:]], entry)


def same_files(one: RunDirectory, other: RunDirectory) -> tuple[int, int] | None:
    """The newest checkpoints' steps, if their manifests alone show that the weights are equal."""
    found = []
    for run in (one, other):
        try:
            stored = StoredCheckpoint(run.checkpoint_path(run.steps()[-1]))
        except (IndexError, Damaged):
            return None
        layout = stored.fields["weights"], stored.header.shards, stored.files_of(["weights"])
        found.append((stored.header.step, layout))
    return (found[0][0], found[1][0]) if found[0][1] == found[1][1] else None


def _mapped(tree: Any, stored: StoredCheckpoint, seen: dict[Any, StoredTensor]) -> Any:
    if isinstance(tree, list):
        return [_mapped(item, stored, seen) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if tree.get("$") != "array":
        return {key: _mapped(item, stored, seen) for key, item in tree.items()}
    if (key := (tree["file"], tree["key"])) not in seen:
        seen[key] = StoredTensor(tree["dtype"], tuple(tree["shape"]), stored.shards(tree))
    return seen[key]


def _version(path: Location) -> object:
    """What tells this checkpoint from a later one of the same name. None if there is none."""
    if is_remote(path):
        file = manifest_path(path)
        if size := file_io.size(file):
            return file, size, file_io.modified(file)
        # Its manifest is deleted first. Only the run knows whether it is meant to be there.
        run = RunDirectory(path.parent.parent)
        return "damaged" if path in map(run.checkpoint_path, run.steps()) else None
    for entry in (path / manifest.NAME, path):
        with suppress(FileNotFoundError):
            found = entry.stat()
            return found.st_ino, found.st_mtime_ns
    return None


def _check_unmoved(path: Location, version: object) -> None:
    # A run renames a checkpoint before deleting any of it, so one still in place is really damaged.
    if version is None or _version(path) != version:
        raise CheckpointVanished(f"{path} was deleted while it was being read. Try again.")
