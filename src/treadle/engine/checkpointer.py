"""Saving checkpoints while training goes on."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from treadle.core.distributed import Group
from treadle.engine.contents import Contents
from treadle.engine.workloads import Saved
from treadle.errors import StorageError
from treadle.storage.fs.locations import Location
from treadle.storage.rundir.backend import DirectoryLost, step_name
from treadle.storage.rundir.directory import RunDirectory
from treadle.storage.rundir.retention import Keep
from treadle.storage.rundir.writer import CheckpointWriter


@dataclass
class Saver:
    """Says what to save, and knows whether there is anything new."""

    directory: RunDirectory | None
    contents: Contents
    group: Group
    writer: CheckpointWriter
    unsaved_since: float | None = None
    """When the first step that is not saved began."""
    last_step: int | None = None
    """That of the newest save, which may be under way or have failed."""
    unasked: bool = False
    """Whether the next save is the run's own idea."""
    _saved: object = None

    @property
    def keep(self) -> Keep | None:
        return None if self.directory is None else self.directory.retention.keep

    def unsaved(self) -> bool:
        """Whether the run has moved since its directory's newest checkpoint."""
        return self.writer.failed or self._saved != self.contents.mark()

    def mark_saved(self) -> None:
        self._saved, self.unsaved_since = self.contents.mark(), None
        self.last_step = self.contents.progress.step

    def save(self, own: Location | None, *, wait: bool, status: dict[str, Any]) -> Saved:
        """Save to `own`, or else to the run's directory, whose `status` is then written too."""
        self.writer.make_way(own)
        if own is None and self.check_lost():
            self._rescue()
        self.contents.script.prepare()
        step = self.contents.progress.step
        path, save_id = self.writer.start(
            step,
            own,
            self._collect,
            sharded=self.contents.learner.sharded,
            best=self.contents.memory.best_steps((self.keep or Keep()).best),
            unasked=self.unasked,
            after_commit=partial(self._write_status, status),
        )
        if own is None:
            self.unasked = False
            self.mark_saved()
        if wait:
            self.writer.wait()
            if own is None and self.check_lost():
                self._rescue()
        return Saved(step, path, save_id)

    def _write_status(self, status: dict[str, Any]) -> None:
        assert self.directory is not None
        self.directory.write_status(status)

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

    def _collect(self, save_id: str) -> tuple[dict[str, Any], Mapping[str, Any], Mapping[str, str]]:
        fields, state = self.contents.gather(save_id, {"history_bytes": 0})
        if self.directory is not None and self.directory.lost:
            rows = [["logged", dict(row)] for row in self.directory.unwritten_rows]
            fields["metrics"]["rows"] = rows + fields["metrics"].get("rows", [])
        return fields, state.weights, state.frozen

    def release_memory(self) -> None:
        self.writer.release_memory()
        self.contents.script.release_memory()
