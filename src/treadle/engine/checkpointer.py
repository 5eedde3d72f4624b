"""Saving checkpoints while training goes on."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

from treadle.core.distributed import Group, on_every_process, side_channel
from treadle.engine.contents import Contents
from treadle.engine.workloads import Saved
from treadle.errors import StorageError, UsageError
from treadle.storage.checkpoint import snapshot
from treadle.storage.fs import drivers, files
from treadle.storage.fs.background import BackgroundJob
from treadle.storage.fs.locations import Location, is_remote
from treadle.storage.rundir import standalone
from treadle.storage.rundir.backend import DirectoryLost, step_name
from treadle.storage.rundir.backlog import Backlog, Upload
from treadle.storage.rundir.directory import RunDirectory
from treadle.storage.rundir.retention import Keep


@dataclass
class Saver:
    """Copies the state on the loop's thread, and writes it on another."""

    directory: RunDirectory | None
    contents: Contents
    group: Group
    writing: set[int] = field(default_factory=set)
    """The steps that may still be on their way to the run's directory."""
    outage: drivers.Outage = field(default_factory=drivers.Outage)
    unsaved_since: float | None = None
    """When the first step that is not saved began."""
    last_step: int | None = None
    """That of the newest save, which may be under way or have failed."""
    unasked: bool = False
    """Whether the next save is the run's own idea."""
    _background: BackgroundJob = field(default_factory=BackgroundJob)
    _buffers: snapshot.StagingBuffers = field(default_factory=dict)
    _saved: object = None
    _backlog: Backlog | None = None
    """That of the run's directory, in a store."""

    @property
    def keep(self) -> Keep | None:
        return None if self.directory is None else self.directory.retention.keep

    def unsaved(self) -> bool:
        """Whether the run has moved since its directory's newest checkpoint."""
        return self._saved != self.contents.mark()

    def mark_saved(self) -> None:
        self._saved, self.unsaved_since = self.contents.mark(), None
        self.last_step = self.contents.progress.step

    def is_out_of_patience(self) -> bool:
        """Whether a save has waited too long for its store. The run then saves once more."""
        return self._backlog is not None and self.outage.is_too_long()

    def target(self, path: Any) -> Location | None:
        """The user's own path for a checkpoint, checked, or None for the run's directory."""
        if path is None and self.directory is None:
            raise UsageError("This run has no directory. Pass Run(directory=), or a path.")
        return None if path is None else standalone.checked_path(path, self.directory, self.group)

    def save(self, own: Location | None, *, wait: bool, status: dict[str, Any]) -> Saved:
        """Save to `own`, or else to the run's directory, whose `status` is then written too."""
        if own is None:
            self._make_way()
        else:
            self.wait()
        if own is None and self.check_lost():
            self._rescue()
        self.contents.script.prepare()
        step, directory = self.contents.progress.step, self.directory if own is None else None
        path = own if directory is None else directory.checkpoint_path(step)
        assert path is not None
        saved = Saved(step, path, self.group.gather(uuid.uuid4().hex)[0])
        best = self._best_steps()
        if directory is not None:
            directory.retention.note_save(step, unasked=self.unasked)
            self.unasked = False
        self.writing |= {step} if directory is not None else set()
        writers = side_channel(self.group) if self.contents.learner.sharded else Group()
        if self.group.rank < writers.size:
            self._background.start(self._job(saved, directory, writers, best, status))
        if directory is not None:
            self.mark_saved()
        if wait:
            self.wait()
            if directory is not None and self.check_lost():
                self._rescue()
        return saved

    def _best_steps(self) -> set[int]:
        return self.contents.memory.best_steps((self.keep or Keep()).best)

    def _make_way(self) -> None:
        """Wait for the last save, unless its store is out. The next one then takes it along."""
        if self._backlog is not None:
            self._backlog.give_way.set()

        def is_stored() -> bool:
            self._background.wait()
            return self._backlog is None or not self._backlog.waiting

        with self._unsaved_on_failure():
            if all(on_every_process(self.group, is_stored)):
                self.writing, self._backlog = set(), None

    def _job(
        self,
        saved: Saved,
        directory: RunDirectory | None,
        writers: Group,
        best: set[int],
        status: dict[str, Any],
    ) -> Callable[[Callable[[], None]], None]:
        """Copy the state, and return what the second thread is to do with it."""
        step, path, shared = saved.step, saved.path, self._frozen_stored(directory)
        taken = self._snapshot(saved, directory, writers, shared)

        @contextmanager
        def writing() -> Iterator[None]:
            with files.explained(f"write the checkpoint {path}"):
                try:
                    yield
                except OSError:
                    # The loop hears of that, and saves elsewhere.
                    if directory is None or writers.size > 1 or not directory.check_lost():
                        raise

        def write(go_on: Callable[[], None], taken: snapshot.Snapshot) -> None:
            with writing():
                if directory is None:
                    standalone.write(taken, path, writers, go_on)
                else:
                    directory.write(taken, step, best, writers, go_on)

        def finish(go_on: Callable[[], None]) -> None:
            if directory is not None and writers.rank == 0:
                with writing():
                    go_on()
                    directory.clean_up()
                    directory.write_status(status)

        def on_disk(go_on: Callable[[], None]) -> None:
            write(go_on, taken)
            finish(go_on)

        if not is_remote(place := path if directory is None else directory.path):
            return on_disk
        if directory is None:
            backlog = Backlog(place, saved.id)
        else:
            fresh = Backlog(place, saved.id, directory.unsent_rows)
            backlog = self._backlog = self._backlog or fresh
            backlog.give_way.clear()
            backlog.awaited.clear()
            keep = directory.retention.entry(best, lambda step: True)
            taken = replace(taken, fields={**taken.fields, "keep": keep})

        def spares(older: int) -> bool:
            return directory is not None and (
                older in best or directory.retention.is_permanent(older)
            )

        def in_store(go_on: Callable[[], None]) -> None:
            upload = Upload(step, taken, write, shared, spares)
            backlog.send(upload, writers, self.outage, go_on, partial(finish, go_on))

        return in_store

    def _frozen_stored(self, directory: RunDirectory | None) -> dict[str, Any]:
        """While a store is out they count as missing, so that no step waits for its answer."""
        if directory is not None and self.outage.since is None:
            with suppress(drivers.Unreachable), drivers.giving_up_when(lambda: True):
                return directory.stored_frozen_files()
        return {}

    def check_lost(self) -> bool:
        """Whether the run has lost its directory. Every process must call it."""
        return self.directory is not None and self.group.from_main(self.directory.check_lost)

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
            raise DirectoryLost(f"{problem}, and step {step:,} is not saved. {error}") from error
        raise DirectoryLost(
            f"{problem}, so it changes nothing there. Step {step:,} is saved in {saved.path}. Go "
            "on from it with start_from=, or move it into the run's checkpoints folder as "
            f"{step_name(step)}."
        )

    def _snapshot(
        self, saved: Saved, directory: RunDirectory | None, writers: Group, stored: dict[str, Any]
    ) -> snapshot.Snapshot:
        history = self.directory.history.fields(saved.step) if self.directory else {}
        fields, state = self.contents.gather(saved.id, {"history_bytes": 0, **history})
        if self.directory is not None and self.directory.lost:
            # It may yet be put among the run's checkpoints, and must then stand for one.
            fields["keep"] = self.directory.retention.entry(self._best_steps(), lambda step: True)
            rows = [["logged", dict(row)] for row in self.directory.unwritten_rows]
            fields["metrics"]["rows"] = rows + fields["metrics"].get("rows", [])
        frozen = state.frozen if directory else {}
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
            on_every_process(self.group, self._await)
        self.writing = set()
        if self._backlog is not None and not self._backlog.waiting:
            self._backlog = None

    def wait_alone(self) -> None:
        """Wait for this process's part in the last save, with no word to the others."""
        with self._unsaved_on_failure():
            self._await()

    def _await(self) -> None:
        if self._backlog is not None:
            self._backlog.awaited.set()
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
        if self._background.is_busy():
            self._backlog = None
        self._background.abandon()

    def clean_up(self) -> None:
        """Finish a clean-up that a kill interrupted."""
        if self.directory is not None and self.group.rank == 0:
            with files.explained(f"clean up {self.directory.path}"):
                self.directory.clean_up()

    def release_memory(self) -> None:
        self._buffers.clear()
        self.contents.script.release_memory()
