"""Gathering a run's state into a checkpoint."""

import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from treadle.description import Description
from treadle.errors import StorageError, UsageError
from treadle.fit_memory import FitMemory
from treadle.group import Group
from treadle.learner import Learner
from treadle.metrics.values import hold, to_host
from treadle.progress import Progress
from treadle.storage import commit, files, snapshot
from treadle.storage.background import Background
from treadle.storage.checkpoint import StoredCheckpoint
from treadle.storage.directory import RunDirectory
from treadle.workloads import Saved

_MOST_SECONDS_WAITED = 1800


class Part(Protocol):
    """Something with a field of its own in the manifest."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class Saver:
    """Copies the state on the loop's thread, and writes it on another."""

    directory: RunDirectory | None
    learner: Learner
    parts: Mapping[str, Part]
    progress: Progress
    memory: FitMemory
    description: Description
    group: Group
    background: Background = field(default_factory=Background)
    _buffers: snapshot.Buffers = field(default_factory=dict)
    _saved: object = None
    _writing: int | None = None
    _best_on_disk: int | None = None
    _in_memory: tuple[int, Mapping[str, Any]] | None = None

    def unsaved(self) -> bool:
        """Whether the run has moved since its directory's newest checkpoint."""
        return self._saved != self._mark()

    def mark_saved(self) -> None:
        self._saved = self._mark()

    def _mark(self) -> object:
        validations = self.parts["events"].state_dict()["counts"].get("validation")
        return self.progress.step, self.progress.epochs_begun, validations, self.memory.state_dict()

    def target(self, path: Any) -> Path | None:
        """The user's own path for a checkpoint, checked, or None for the run's directory."""
        if path is None:
            if self.directory is None:
                raise UsageError("This run has no directory. Pass Run(directory=), or a path.")
            return None
        # A link to a checkpoint stays a link.
        own = files.as_path("A checkpoint's path", path)
        own = own.resolve() if own.is_symlink() else own
        if self.directory and (
            self.directory.manages(own) or self.directory.path.is_relative_to(own)
        ):
            raise UsageError(f"{own} belongs to the run. Save to another path, or give none.")
        if Path.cwd().is_relative_to(own):
            raise UsageError(
                f"Saving would replace the working directory {own}. Name a new folder."
            )
        self.group.from_main(lambda: commit.check_target(own))
        return own

    def save(self, own: Path | None, *, wait: bool, status: dict[str, Any]) -> Saved:
        """Save to `own`, or else to the run's directory, whose `status` is then written too."""
        self.wait()
        directory = self.directory if own is None else None
        path = own or self._checkpoint_path(self.progress.step)
        saved = Saved(self.progress.step, path, self.group.gather(uuid.uuid4().hex)[0])
        best = self._protected(saving=directory is not None)
        self._writing = saved.step if directory is not None else None
        writers = self.group.second() if self.learner.sharded else Group()
        if self.group.rank < writers.size:
            taken = self._snapshot(saved, directory, writers)

            def write(go_on: Callable[[], None]) -> None:
                def before_commit() -> dict[str, Any]:
                    go_on()
                    return directory.before_commit(taken) if directory else {}

                with files.explained(f"write the checkpoint {path}"):
                    commit.write(taken, path, writers, before_commit)
                    if directory is not None and writers.rank == 0:
                        go_on()
                        directory.clean_up(best)
                        directory.write_status(status)

            self.background.start(write)
        if directory is not None:
            self.mark_saved()
        if wait:
            self.wait()
        return saved

    def _protected(self, *, saving: bool) -> int | None:
        """The best's step. If its save failed, that of the last best that reached the disk."""
        step = self.memory.best_step
        if self.best_path() is not None:
            self._best_on_disk = step
        return step if saving and step == self.progress.step else self._best_on_disk

    def _snapshot(
        self, saved: Saved, directory: RunDirectory | None, writers: Group
    ) -> snapshot.Snapshot:
        state = self.learner.snapshot()
        fields = {
            "id": saved.id,
            "step": saved.step,
            "epoch": self.progress.epoch,
            "history_bytes": self.directory.history.length if self.directory else 0,
            "settings": self.description.settings(self.progress.position),
            "environment": self.description.environment(),
            **{name: part.state_dict() for name, part in self.parts.items()},
            "learner": state.rest,
        }
        frozen, on_disk = (state.frozen, directory.frozen_on_disk()) if directory else ({}, {})
        return snapshot.take(fields, state.weights, frozen, self._buffers, on_disk, writers)

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        try:
            self.background.check()
        except BaseException:
            self._saved = None
            raise

    def wait(self) -> None:
        """Return when the last save is on disk. Every process must call it."""
        try:
            self.group.everywhere(self.background.wait)
            self._writing = None
        except BaseException:
            self._saved = None
            raise

    def clean_up(self) -> None:
        """Finish a clean-up that a kill interrupted."""
        if self.directory is not None and self.group.rank == 0:
            with files.explained(f"clean up {self.directory.path}"):
                self.directory.clean_up(self._protected(saving=False))

    def release_memory(self) -> None:
        self._buffers.clear()

    def keep_in_memory(self) -> None:
        """Hold a copy of the weights, for a best that gets no checkpoint."""
        weights = self.learner.snapshot().weights
        self._in_memory = (self.progress.step, {k: to_host(hold(v)) for k, v in weights.items()})

    def best_path(self) -> Path | None:
        step = self.memory.best_step
        if step is None or self.directory is None:
            return None
        path = self._checkpoint_path(step)
        return path if path.is_dir() else None

    def best_weights(self) -> Mapping[str, Any]:
        step = self.memory.best_step
        if step is None:
            raise UsageError(
                "This run has no best checkpoint. First call "
                "fit(..., best=treadle.minimize('valid/loss')) and let it validate."
            )
        if self._in_memory is not None and self._in_memory[0] == step:
            return self._in_memory[1]
        # A handler may ask on one process only, so this waits for the save without the others.
        self.background.wait()
        deadline = time.monotonic() + (_MOST_SECONDS_WAITED if self._writing == step else 0)
        while self.best_path() is None and time.monotonic() < deadline and self.group.rank:
            time.sleep(0.05)
        if (path := self.best_path()) is None:
            raise StorageError(
                f"The best weights, of step {step}, have no checkpoint: it was deleted, or an "
                "earlier launch ran with checkpoint=None."
            )
        stored = StoredCheckpoint(path).verify()
        weights: Mapping[str, Any] = stored.read("weights", lazily=self.learner.sharded)
        return weights

    def _checkpoint_path(self, step: int) -> Path:
        assert self.directory is not None
        return self.directory.checkpoint_path(step)
