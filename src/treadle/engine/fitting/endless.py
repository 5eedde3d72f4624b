"""Warning of cadences and limits that wait for an epoch which may never end."""

from collections.abc import Callable

from treadle.engine.fitting.cadence import EACH_EPOCH
from treadle.engine.fitting.options import Options
from treadle.engine.state import Progress
from treadle.errors import UsageError, counted, warn

_STEPS_BEFORE_WARNING = 1000


def no_epochs(effect: str, otherwise: str) -> UsageError:
    return UsageError(
        f"The training data never ends an epoch, so {effect}. Give epochs a length with "
        f"Run(steps_per_epoch=...), or {otherwise}."
    )


def check_needs_no_epoch(options: Options, note: Callable[[str], None]) -> None:
    """For data that is known to be endless."""
    if options.epochs and options.steps is None:
        raise no_epochs(f"fit(epochs={options.epochs}) would not finish", "write fit(steps=...)")
    watched = options.goal and options.validate[options.goal.name.partition("/")[0]]
    if options.patience is not None and watched and watched.steps is None:
        raise no_epochs("patience would never run out", "pass validate=treadle.every(steps=...)")
    chosen = [("validate", each) for each in options.validate.values() if each is not EACH_EPOCH]
    for name, cadence in (*chosen, ("checkpoint", options.checkpoint)):
        if cadence and cadence.steps is None and cadence.minutes is None:
            raise no_epochs(f"{name}= would never come due", "write treadle.every(steps=...)")
    if len(chosen) < len(options.validate):
        note("With no epochs, fit validates only at its end. See validate= and steps_per_epoch=.")


class EpochWatch:
    """Nothing shows that a stream is endless, so this goes by how long its first epoch lasts."""

    def __init__(self, options: Options, progress: Progress, *, may_be_endless: bool) -> None:
        self._progress = progress
        self._first_step = progress.step
        unvalidated = any(cadence.steps is None for cadence in options.validate.values())
        unlimited = options.epochs is not None and options.steps is None
        waiting = ["validation"] * unvalidated + [f"epochs={options.epochs}"] * unlimited
        self._waiting = " and ".join(waiting) if may_be_endless else ""

    def announce(self, note: Callable[[str], None]) -> None:
        if self._waiting and not self._progress.epoch:
            note(f"Counting in epochs ({self._waiting}) needs a stream that ends.")

    def check(self, *, finished: bool = False) -> None:
        """Warn once, if the first epoch has gone on for long or has outlasted the run."""
        step = self._progress.step
        overdue = step >= _STEPS_BEFORE_WARNING or (finished and step > self._first_step)
        if self._waiting and overdue and not self._progress.epoch:
            waiting, self._waiting = self._waiting, ""
            warn(
                "endless-epoch",
                f"The stream's first epoch has not ended in {counted(step, 'step')}, which holds "
                f"up {waiting}. If the stream is endless, pass Run(steps_per_epoch=...), or write "
                "fit(steps=..., validate=treadle.every(steps=...)).",
            )
