"""Finding the weights of a run's best validation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.engine.checkpointer import Saver
from treadle.engine.fit_memory import FitMemory
from treadle.errors import StorageError, UsageError
from treadle.learners.protocol import Learner
from treadle.metrics.values import hold, to_host
from treadle.storage.checkpoint.reader import StoredCheckpoint
from treadle.storage.fs.locations import Location
from treadle.storage.rundir.directory import RunDirectory


@dataclass
class BestWeights:
    """They are in a checkpoint, or in memory for a run that saves none."""

    directory: RunDirectory | None
    learner: Learner
    memory: FitMemory
    saver: Saver
    is_main: bool
    _in_memory: tuple[int | None, Mapping[str, Any]] | None = None

    def keep_in_memory(self) -> None:
        """Hold a copy of the weights, for a best that gets no checkpoint."""
        weights = self.learner.snapshot().weights
        self._in_memory = (self.memory.best_step, {k: to_host(hold(v)) for k, v in weights.items()})

    def path(self) -> Location | None:
        # `fit` asks once its work has ended.
        return self.saver.writer.best_path(self.memory.best_step)

    def read(self) -> Mapping[str, Any]:
        step = self.memory.best_step
        if step is None:
            raise UsageError(
                "This run has no best checkpoint. First call "
                "fit(..., best=treadle.minimize('valid/loss')) and let it validate."
            )
        if self._in_memory is not None and self._in_memory[0] == step:
            return self._in_memory[1]
        if (path := self.saver.writer.wait_for_best(step)) is None:
            raise StorageError(
                f"The best weights, of step {step}, have no checkpoint: it was deleted, or an "
                "earlier launch ran with checkpoint=None or Keep(best=0)."
            )
        stored = StoredCheckpoint(path).verify(needed=())
        if self.directory is not None and not stored.belongs_to(self.directory.identity):
            raise StorageError(
                f"{path} is now a checkpoint of another run. Bring this run's directory back."
            )
        weights: Mapping[str, Any] = stored.read("weights", lazily=self.learner.sharded)
        return weights
