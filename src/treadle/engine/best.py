"""What counts as the best checkpoint, and when patience runs out."""

import math
from dataclasses import dataclass, field

from treadle.core.arguments import number, optional_whole_number
from treadle.errors import UsageError
from treadle.storage.fs.locations import Location


@dataclass(frozen=True)
class Goal:
    """What `minimize` and `maximize` return. `sign` is 1 where more is better."""

    name: str
    sign: int
    patience: int | None
    min_delta: float

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise UsageError(f"Name a metric, as in minimize('valid/loss'). Got {self.name!r}.")
        optional_whole_number("patience", self.patience)
        number("min_delta", self.min_delta, zero=True)

    def improves(self, value: float, on: float | None) -> bool:
        return not math.isnan(value) and (on is None or self.sign * (value - on) > self.min_delta)


def minimize(name: str, patience: int | None = None, min_delta: float = 0) -> Goal:
    """The best checkpoint has the least `name`, lower by more than `min_delta` than any before.

    With `patience`, the run ends after that many validations in a row without a new best.
    """
    return Goal(name, -1, patience, min_delta)


def maximize(name: str, patience: int | None = None, min_delta: float = 0) -> Goal:
    """As `minimize`, for a metric where more is better."""
    return Goal(name, 1, patience, min_delta)


@dataclass(frozen=True)
class Best:
    """The best validation so far. `path` is None if its checkpoint is not stored."""

    step: int
    value: float
    path: Location | None


@dataclass
class Standing:
    """Progress towards a goal.

    A validation off the cadence can set the best. Patience runs against `bar`, which only those
    on the cadence move, so that ending a run and extending it changes nothing.
    """

    name: str
    sign: int
    step: int | None = None
    value: float | None = None
    bar: float | None = None
    waited: int = 0
    runners_up: list[tuple[int, float]] = field(default_factory=list)
    """The step and value of the next best validations, best first."""

    def steps(self, count: int) -> list[int]:
        """Those of the `count` best validations."""
        ranked = [] if self.step is None else [self.step, *(step for step, _ in self.runners_up)]
        return ranked[:count]

    def consider(
        self, goal: Goal, step: int, value: float, count: int, *, on_cadence: bool
    ) -> bool:
        """Take in a validation, remember the `count` best, and say whether it is a new best."""
        if on_cadence:
            better = goal.improves(value, self.bar)
            self.bar, self.waited = (value, 0) if better else (self.bar, self.waited + 1)
        if math.isnan(value):
            return False
        others = dict(self.runners_up) | {step: value}
        if is_best := goal.improves(value, self.value):
            if self.step is not None and self.value is not None:
                others[self.step] = self.value
            self.step, self.value = step, value
        ranked = sorted(others.items(), key=lambda pair: (-self.sign * pair[1], pair[0]))
        self.runners_up = [pair for pair in ranked if pair[0] != self.step][: max(0, count - 1)]
        return is_best
