"""Saving checkpoints while training goes on."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from treadle.addresses import Place
from treadle.contents import Contents
from treadle.errors import StorageError, UsageError
from treadle.group import Group
from treadle.storage import files, snapshot, targets
from treadle.storage.background import Background
from treadle.storage.directory import RunDirectory
from treadle.storage.retention import Keep
from treadle.storage.site import Displaced, step_name
from treadle.workloads import Saved

_MOST_SECONDS_UNSAVED = 300


@dataclass
class Saver:
    """Copies the state on the loop's thread, and writes it on another."""

    directory: RunDirectory | None
    contents: Contents
    group: Group
    writing: int | None = None
    """The step that may still be on its way to the run's directory."""
    unsaved_since: float | None = None
    _background: Background = field(default_factory=Background)
    _buffers: snapshot.Buffers = field(default_factory=dict)
    _saved: object = None

    @property
    def keep(self) -> Keep | None:
        return None if self.directory is None else self.directory.retention.keep

    def unsaved(self) -> bool:
        """Whether the run has moved since its directory's newest checkpoint."""
        return self._saved != self.contents.mark()

    def mark_saved(self) -> None:
        self._saved, self.unsaved_since = self.contents.mark(), None

    def is_overdue(self) -> bool:
        """Called before each step: whether the first one that is not saved began too long ago."""
        now = time.monotonic()
        if self.unsaved_since is None:
            self.unsaved_since = now
        return now - self.unsaved_since >= _MOST_SECONDS_UNSAVED

    def target(self, path: Any) -> Place | None:
        """The user's own path for a checkpoint, checked, or None for the run's directory."""
        if path is None and self.directory is None:
            raise UsageError("This run has no directory. Pass Run(directory=), or a path.")
        return None if path is None else targets.checked(path, self.directory, self.group)

    def save(self, own: Place | None, *, wait: bool, status: dict[str, Any]) -> Saved:
        """Save to `own`, or else to the run's directory, whose `status` is then written too."""
        self.wait()
        if own is None and self.is_displaced():
            self._rescue()
        self.contents.script.prepare()
        step, directory = self.contents.progress.step, self.directory if own is None else None
        path = own if directory is None else directory.checkpoint_path(step)
        assert path is not None
        saved = Saved(step, path, self.group.gather(uuid.uuid4().hex)[0])
        best = self.contents.memory.best_steps((self.keep or Keep()).best)
        self.writing = step if directory is not None else None
        writers = self.group._second() if self.contents.learner.sharded else Group()
        if self.group.rank < writers.size:
            taken = self._snapshot(saved, directory, writers)

            def write(go_on: Callable[[], None]) -> None:
                with files.explained(f"write the checkpoint {path}"):
                    if directory is None:
                        targets.write(taken, path, writers, go_on)
                        return
                    try:
                        directory.write(taken, step, best, writers, go_on)
                        if writers.rank == 0:
                            go_on()
                            directory.clean_up()
                            directory.write_status(status)
                    except OSError:
                        # The loop hears of that, and saves elsewhere.
                        if writers.size > 1 or not directory.is_displaced():
                            raise

            self._background.start(write)
        if directory is not None:
            self.mark_saved()
        if wait:
            self.wait()
            if directory is not None and self.is_displaced():
                self._rescue()
        return saved

    def is_displaced(self) -> bool:
        """Whether the run has lost its directory. Every process must call it."""
        return self.directory is not None and self.group.from_main(self.directory.is_displaced)

    def _rescue(self) -> NoReturn:
        """The state in memory may be all that is left of the run."""
        assert self.directory is not None
        path, step = self.directory.path, self.contents.progress.step
        name = f"{path.name}-rescued-step-{step}-{self.group.gather(uuid.uuid4().hex[:6])[0]}"
        problem = f"{path} was moved, deleted or replaced while this launch worked in it"
        self._saved = None
        try:
            saved = self.save(path.parent / name, wait=True, status={})
        except StorageError as error:
            raise Displaced(f"{problem}, and step {step:,} is not saved. {error}") from error
        raise Displaced(
            f"{problem}, so it changes nothing there. Step {step:,} is saved in {saved.path}. Go "
            "on from it with start_from=, or move it into the run's checkpoints folder as "
            f"{step_name(step)}."
        )

    def _snapshot(
        self, saved: Saved, directory: RunDirectory | None, writers: Group
    ) -> snapshot.Snapshot:
        history = self.directory.history.fields(saved.step) if self.directory else {}
        fields, state = self.contents.gather(saved.id, {"history_bytes": 0, **history})
        frozen, stored = (state.frozen, directory.frozen_stored()) if directory else ({}, {})
        return snapshot.take(fields, state.weights, frozen, self._buffers, stored, writers)

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        # This runs before every step, where a context manager would cost too much.
        try:
            self._background.check()
        except BaseException:
            self._saved = None
            raise

    def wait(self) -> None:
        """Return when the last save is stored. Every process must call it."""
        with self._unsaved_on_failure():
            self.group._everywhere(self._background.wait)
        self.writing = None

    def wait_alone(self) -> None:
        """Wait for this process's part in the last save, with no word to the others."""
        with self._unsaved_on_failure():
            self._background.wait()

    @contextmanager
    def _unsaved_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._saved = None
            raise

    def abandon(self) -> None:
        """Let a save that is under way change nothing more."""
        self._background.abandon()

    def clean_up(self) -> None:
        """Finish a clean-up that a kill interrupted."""
        if self.directory is not None and self.group.rank == 0:
            with files.explained(f"clean up {self.directory.path}"):
                self.directory.clean_up()

    def release_memory(self) -> None:
        self._buffers.clear()
        self.contents.script.release_memory()
