"""A run directory: which checkpoint to resume from, and which to keep."""

import enum
import itertools
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Final

from treadle.addresses import Address, Place
from treadle.errors import StorageError, UsageError, warn
from treadle.group import Group
from treadle.storage import files, history, manifest, places, site, status_file
from treadle.storage.checkpoint import StoredCheckpoint
from treadle.storage.history import History
from treadle.storage.in_store import InStore
from treadle.storage.manifest import Damaged
from treadle.storage.on_disk import OnDisk
from treadle.storage.snapshot import Snapshot

STATUS = status_file.NAME

Rejected = list[tuple[int, Damaged]]


class Stored(enum.Enum):
    """Stands for an argument that was not given, so that the run's stored value holds."""

    STORED = enum.auto()

    def __repr__(self) -> str:
        return "<as stored>"


STORED: Final = Stored.STORED


@dataclass(frozen=True)
class _KeepPolicy:
    """Which checkpoints stay, besides the best. Each manifest holds it, under these names."""

    last: int | None = 3
    """How many of the newest, or None for all."""
    through: int | None = None
    """A step up to which all stay."""

    def surplus(self, steps: list[int]) -> list[int]:
        older = steps[: -self.last] if self.last else []
        return [step for step in older if self.through is None or step > self.through]


class RunDirectory:
    """On a disk or in an object store. Only the main process changes it, under the lock.

    `keep` is how many of the newest checkpoints stay, or None for all. By default it is the policy
    of the checkpoint that the run goes on from, else 3.
    """

    def __init__(self, path: Place, keep: int | Stored | None = STORED) -> None:
        self._site: site.Site = InStore(path) if isinstance(path, Address) else OnDisk(path)
        self.path = path
        self.history = History(self._site.log)
        self.mailbox = self._site.mailbox
        self._frozen: dict[str, Any] = {}
        """The manifest entries of the shared files that are known to be sound."""
        self._keep_given = keep is not STORED
        self._keep = _KeepPolicy() if keep is STORED else _KeepPolicy(keep)
        self._checkpoints = path / manifest.CHECKPOINTS

    def locked(self) -> AbstractContextManager[None]:
        """Keep other launches out, and check that none has worked here since this one did."""
        return self._site.locked()

    def in_use(self) -> bool | None:
        """Whether a launch holds the lock, or None if there is no telling. It changes nothing."""
        return self._site.in_use()

    def checkpoint_path(self, step: int) -> Place:
        return self._checkpoints / site.step_name(step)

    def saved_path(self, step: int | None) -> Place | None:
        """The step's checkpoint, if it has one."""
        return self.checkpoint_path(step) if step is not None and self._site.has(step) else None

    def claims(self, path: Place) -> bool:
        """Whether `path` holds the run's checkpoints, or is one that the clean-up may delete."""
        own = [self.path, self._checkpoints, self.path / manifest.FROZEN]
        around = tuple(f"{str(each).rstrip('/')}/" for each in (path, _real(path)))
        if any(f"{each}/".startswith(around) for each in (*own, *map(_real, own))):
            return True
        inside = _real(path.parent) == _real(self._checkpoints)
        return inside and site.STEP.fullmatch(path.name) is not None

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return self._site.steps()

    def newest_sound(
        self, needed: Collection[str] | None = None
    ) -> tuple[StoredCheckpoint | None, Rejected]:
        """The newest checkpoint that verifies, and the newer ones that do not. Changes nothing."""
        rejected: Rejected = []
        for step in reversed(self.steps()):
            try:
                return StoredCheckpoint(self.checkpoint_path(step)).verify(needed=needed), rejected
            except Damaged as damage:
                rejected.append((step, damage))
        if rejected:
            raise StorageError(
                f"Every checkpoint in {self.path} is damaged: "
                f"{'; '.join(str(damage) for _, damage in rejected)}. "
                "Bring one back from a backup, or use a new directory to start again."
            )
        return None, rejected

    def open(self) -> tuple[StoredCheckpoint | None, Rejected]:
        """Clear what a kill left behind, and find the checkpoint to resume from."""
        with files.explained(f"read {self.path}"):
            status = self.status()
            self._site.clear_leftovers()
            found, rejected = self.newest_sound()
        if found is None and status.get("saved"):
            raise StorageError(
                f"The run in {self.path} had checkpoints, and they are gone. Bring them back, "
                "or delete the directory to start again."
            )
        if found is None and not status:
            for path in (self.path / STATUS, self.path / history.NAME):
                if places.size(path):
                    raise UsageError(
                        f"{path} is not part of a Treadle run, and a run here would overwrite "
                        "it. Move it, or use another directory."
                    )
        return found, rejected

    def go_back_to(self, found: StoredCheckpoint | None, rejected: Rejected) -> None:
        """Drop all that came after a checkpoint, or everything if there is none."""
        with files.explained(f"write to {self.path}"):
            for step, damage in rejected:
                aside = self._unused(f"damaged-{site.step_name(step)}")
                self._site.set_aside(step, aside)
                warn(
                    "checkpoint-damaged",
                    f"The checkpoint {site.step_name(step)} is damaged: {damage}. It was set aside "
                    f"as {aside}, and the run goes on from {found and found.path.name}.",
                )
            if isinstance(self._checkpoints, Path):
                self._checkpoints.mkdir(exist_ok=True)
            self.mailbox.clear()
            self.history.cut(found.fields["history_bytes"] if found else 0)
        if not self._keep_given and found and (policy := found.fields["keep"]):
            self._keep = _KeepPolicy(policy["last"], policy["through"])
        listed = found.fields["files"] if found else {}
        self._frozen = {k: v for k, v in listed.items() if manifest.FROZEN_FILE.fullmatch(k)}

    def _unused(self, name: str) -> str:
        taken = places.names(self._checkpoints)
        candidates = (f"{name}-{n}" if n else name for n in itertools.count())
        return next(candidate for candidate in candidates if candidate not in taken)

    def frozen_stored(self) -> dict[str, Any]:
        """The shared files that a new checkpoint need not write again."""
        self._frozen = {k: v for k, v in self._frozen.items() if places.size(self.path / k)}
        return self._frozen

    def write(self, snapshot: Snapshot, step: int, group: Group, go_on: Callable[[], None]) -> None:
        """Save a checkpoint, and first all that it refers to. `go_on` may raise, to give it up."""

        def before_commit() -> dict[str, Any]:
            go_on()
            if (name := snapshot.frozen) is None:
                self._frozen = {}
            elif name not in self._frozen:
                self._frozen = {name: self._site.write_frozen(name, snapshot.files[name])}
            # The checkpoint records the history's length.
            self._site.log.sync()
            return self._frozen

        fields = {**snapshot.fields, "keep": asdict(self._keep)}
        self._site.write(replace(snapshot, fields=fields), step, group, before_commit)

    def clean_up(self, best: int | None) -> None:
        """Delete checkpoints that are neither kept nor the best, and files that none refers to."""
        self._site.clear_leftovers()
        for step in self._keep.surplus(self.steps()):
            if step != best:
                self._site.remove(step)
        shared = (f"{manifest.FROZEN}/{name}" for name in places.names(self.path / manifest.FROZEN))
        if unused := set(filter(manifest.FROZEN_FILE.fullmatch, shared)) - set(self._frozen):
            for folder in self._site.folders():
                try:
                    unused -= set(StoredCheckpoint(folder).fields["files"])
                except Damaged:
                    continue
                except OSError:
                    return  # It may refer to any of them.
            for name in unused:
                self._site.remove_frozen(name)

    def status(self) -> dict[str, Any]:
        """What `run.json` says, or nothing if it is missing or damaged."""
        return status_file.read(self.path)

    def write_status(self, status: dict[str, Any]) -> None:
        with files.explained(f"write to {self.path}"):
            self._site.write_status(status)


def _real(place: Place) -> Place:
    return place.resolve() if isinstance(place, Path) else place
