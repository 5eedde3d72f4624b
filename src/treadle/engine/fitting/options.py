"""The arguments of `fit`, checked, and its result."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, Literal

from treadle.core.arguments import number, optional_whole_number
from treadle.engine.best import Best, Goal
from treadle.engine.fitting import cadence
from treadle.engine.fitting.cadence import Cadence
from treadle.errors import UsageError
from treadle.learners.schedules import check_watched
from treadle.storage.rundir.retention import Keep

Reason = Literal["epochs", "steps", "patience", "min_lr", "stopped", "paused"]


@dataclass(frozen=True)
class Fitted:
    """How `fit` ended. `metrics` has the latest value of every metric that is a number."""

    step: int
    finished: bool
    reason: Reason
    metrics: dict[str, Any]
    best: Best | None


@dataclass(frozen=True)
class Options:
    epochs: int | None
    steps: int | None
    min_lr: float | None
    max_time: float | None
    validate: dict[str, Cadence]
    checkpoint: Cadence | None
    keep: Keep
    goal: Goal | None

    @property
    def patience(self) -> int | None:
        return self.goal.patience if self.goal else None

    @property
    def limits(self) -> list[Any]:
        """What decides when the run ends."""
        patience = [*astuple(self.goal)] if self.goal and self.patience else None
        return [self.epochs, self.steps, self.min_lr, patience]

    @property
    def cadences(self) -> list[Cadence]:
        return [*self.validate.values(), *self.saves]

    @property
    def saves(self) -> list[Cadence]:
        return [self.checkpoint, Cadence(self.keep.every)] if self.checkpoint else []


def read_options(sets: Sequence[str], *, keep: Keep | None, **given: Any) -> Options:
    """Check the arguments, for a run with these sets. With no directory it has no `keep`."""
    checkpoint = cadence.checked("checkpoint", given["checkpoint"])
    min_lr, max_time, goal = given["min_lr"], given["max_time"], given["best"]
    if not isinstance(goal, Goal | None):
        raise UsageError(
            f"best={goal!r} does not say which way is better. Write "
            "best=treadle.minimize('valid/loss') or treadle.maximize('valid/accuracy')."
        )
    options = Options(
        epochs=optional_whole_number("epochs", given["epochs"], least=0),
        steps=optional_whole_number("steps", given["steps"], least=0),
        min_lr=None if min_lr is None else number("min_lr", min_lr, zero=True),
        max_time=None if max_time is None else number("max_time (seconds)", max_time, zero=True),
        validate=cadence.per_set(given["validate"], sets),
        checkpoint=None if keep is None else checkpoint,
        keep=keep or Keep(),
        goal=goal,
    )
    if max_time is None and all(limit is None for limit in options.limits):
        raise UsageError(
            "fit has no limit, and would never end. Give epochs=, steps=, min_lr= or max_time=, "
            "or best= with a patience."
        )
    if goal is not None:
        check_watched(goal.name, sets, "best")
        if goal.name.partition("/")[0] not in options.validate:
            raise UsageError(f"best watches {goal.name!r}, and validate= turns that set off.")
    return options
