"""How often `fit` validates and saves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.core.arguments import number, optional_whole_number
from treadle.engine.state import Progress
from treadle.errors import UsageError, choices


@dataclass(frozen=True)
class Cadence:
    """What `every` returns."""

    steps: int | None = None
    epochs: int | None = None
    minutes: float | None = None

    def due(self, progress: Progress) -> bool:
        """Whether the step or the epoch count calls for it."""
        by_step = self.steps is not None and progress.step > 0 and progress.step % self.steps == 0
        by_epoch = self.epochs is not None and progress.epoch % self.epochs == 0
        return by_step or (by_epoch and progress.at_epoch_end)

    def next_step(self, step: int) -> int | None:
        return None if self.steps is None else (step // self.steps + 1) * self.steps


def every(
    *, steps: int | None = None, epochs: int | None = None, minutes: float | None = None
) -> Cadence:
    """A cadence: whichever of these comes. `minutes` is for checkpoints only."""
    if steps is None and epochs is None and minutes is None:
        raise UsageError("Write every(steps=100), every(epochs=1) or every(minutes=5).")
    return Cadence(
        optional_whole_number("steps", steps),
        optional_whole_number("epochs", epochs),
        None if minutes is None else number("minutes", minutes),
    )


EACH_EPOCH = every(epochs=1)
FIVE_MINUTES = every(minutes=5)


def checked(argument: str, cadence: Any) -> Cadence | None:
    if cadence is not None and not isinstance(cadence, Cadence):
        raise UsageError(
            f"{argument}={cadence!r} is not a cadence. Write {argument}=treadle.every(steps=100) "
            "or treadle.every(epochs=1), or None to turn it off."
        )
    return cadence


def per_set(validate: Any, sets: Sequence[str]) -> dict[str, Cadence]:
    """The cadence of each validation set that has one. A set that a dict omits gets the default."""
    given = validate if isinstance(validate, Mapping) else dict.fromkeys(sets, validate)
    for cadence in given.values() if isinstance(validate, Mapping) else [validate]:
        if checked("validate", cadence) and cadence.minutes is not None:
            raise UsageError(
                "Validation cannot follow the clock (minutes=), or a resumed run would differ. "
                "Write validate=treadle.every(steps=...) or every(epochs=...)."
            )
    for name in given:
        if name not in sets:
            raise UsageError(f"validate names no validation set {name!r}. {choices(name, sets)}")
    return {name: cadence for name in sets if (cadence := given.get(name, EACH_EPOCH))}
