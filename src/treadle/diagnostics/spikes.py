"""Telling a loss spike from noise, from a hard batch, and from a loss that drifts.

Every measure is a median, so that the outliers which it is to find do not move it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

PATIENCE = 16
"""The steps for which the loss must stay high."""
WINDOW = 40
"""The steps within which that must follow the jump."""

_FEWEST, _LEVEL_STEPS, _NOISE_STEPS, _STEPS_PER_UPDATE = 8, 20, 100, 8
_DEVIATIONS, _SHARE_OF_LEVEL, _SHARE_OF_PROGRESS, _NORM_FACTOR = 6, 0.2, 0.03, 10
_MOST_SKIPPED = 24


class Alarm(NamedTuple):
    first: int
    """The step that is most likely at fault."""
    step: int
    """The one whose row settled it."""
    text: str


@dataclass
class _Series:
    """One loss, with its gradient's norm. A step is `high` if its loss is above the `ceiling`."""

    prefix: str
    start: float | None = None
    """The level at which the run began."""
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    unused: int = 0
    """The losses that have come since the following four were computed."""
    level: float = 0.0
    ceiling: float = math.inf
    margin: float = math.inf
    norm_ceiling: float = math.inf
    rate: float = math.inf
    suspects: list[list[float]] = field(default_factory=list)
    """For each recent jump: its step, its size in margins, and its loss."""
    highs: list[bool] = field(default_factory=list)
    """Whether each step since was high."""
    was_odd: bool = False
    skipped: int = 0
    """The latest updates that the learner itself has skipped."""

    def add(self, row: Mapping[str, Any], loss: float) -> Alarm | None:
        step, prefix = row["step"], self.prefix
        if (rate := row.get(f"{prefix}lr", 0.0)) > 2 * self.rate and self.start is not None:
            self.begin_again()  # A schedule's warm restart is meant to raise the loss.
        self.rate = rate or math.inf
        self.skipped = self.skipped + 1 if row.get(f"{prefix}skipped") else 0
        norm = 0.0 if self.skipped else row.get(f"{prefix}grad_norm", 0.0)
        is_high = not -math.inf < loss <= self.ceiling
        if is_high or norm > self.norm_ceiling:
            self._note_jump(step, loss, norm)
        else:
            self.was_odd = False
        if self.skipped > _MOST_SKIPPED:
            return Alarm(step - _MOST_SKIPPED, step, f"{prefix}grad_norm was not finite")
        if self.suspects:
            self.suspects = [each for each in self.suspects if step - each[0] < WINDOW]
            self.highs = [*self.highs[1 - PATIENCE :], is_high] if self.suspects else []
            if is_high and len(self.highs) == PATIENCE and 2 * sum(self.highs) > PATIENCE:
                return self._alarm(step)
        if not (is_high and self.suspects):
            self._learn(loss, norm)
        return None

    def _note_jump(self, step: int, loss: float, norm: float) -> None:
        """A loss that creeps over the ceiling is no jump, and moves the ceiling with it."""
        if math.isfinite(loss):
            rise = (loss - self.losses[-1]) / self.margin if self.losses else 0.0
            size = max(rise, norm / self.norm_ceiling)
        else:
            size = loss = math.inf
        if size > 1 and not (self.was_odd and self.suspects):
            self.suspects.append([step, size, loss])
        self.was_odd = bool(self.suspects)

    def _learn(self, loss: float, norm: float) -> None:
        self.losses.append(loss)
        if 0 < norm < math.inf:
            self.norms.append(norm)
        self.unused += 1
        if self.unused < _STEPS_PER_UPDATE or len(self.losses) < _FEWEST:
            return
        losses = self.losses = self.losses[-_NOISE_STEPS:]
        self.norms, self.unused = self.norms[-_LEVEL_STEPS:], 0
        if self.start is None:
            self.start = median(losses[:3])
        level = self.level = median(losses[-_LEVEL_STEPS:])
        # From one step to the next, so that a falling loss does not count as noise.
        noise = median([abs(b - a) for a, b in zip(losses, losses[1:], strict=False)])  # noqa: RUF007
        # The losses of a game, such as a GAN's, swing by their own size while all is well.
        swing = 3 * max(abs(self.start), abs(level)) if self.prefix.count("/") > 1 else 0.0
        shares = _SHARE_OF_LEVEL * abs(level), _SHARE_OF_PROGRESS * (self.start - level)
        self.margin = max(_DEVIATIONS * noise, swing, *shares) or math.inf
        self.ceiling = level + self.margin
        self.norm_ceiling = _NORM_FACTOR * median(self.norms) if self.norms else math.inf

    def begin_again(self, *, forget: bool = False) -> None:
        """Until the new level is known, a loss is high only above the run's first, if at all."""
        self.ceiling = math.inf if forget else max(self.ceiling, self.untrained)
        self.losses, self.norms, self.unused = self.losses[-1:], [], 0
        self.suspects, self.highs, self.norm_ceiling = [], [], math.inf

    @property
    def untrained(self) -> float:
        """A loss above this is worse than the run's first."""
        return math.inf if self.start is None else max(self.start, self.level) + self.margin

    def alarm_at_end(self, step: int) -> Alarm | None:
        """No later step will show whether the loss falls back, so a gross jump is enough."""
        if not self.highs or not self.highs[-1] or 0 < self.skipped < 4:
            return None
        is_gross = any(loss > self.untrained for _, _, loss in self.suspects)
        return self._alarm(step) if is_gross or self.highs[-4:] == [True] * 4 else None

    def _alarm(self, step: int) -> Alarm:
        first, _, loss = max(self.suspects, key=lambda each: each[1])
        what = f"{self.prefix}loss went from {self.level:.3g} to {loss:.3g}"
        if loss <= self.ceiling:
            what = f"{self.prefix}grad_norm jumped, and then the loss rose"
        return Alarm(int(first), step, what.replace("to inf", "to a value that is not finite"))

    def is_usual(self, row: Mapping[str, Any]) -> bool:
        loss, norm = (row.get(self.prefix + name, 0.0) for name in ("loss", "grad_norm"))
        is_skipped = row.get(f"{self.prefix}skipped")
        return not is_skipped and -math.inf < loss <= self.ceiling and norm <= self.norm_ceiling


@dataclass
class SpikeDetector:
    """Reads a history's rows in order, up to the first alarm. Its state is plain values."""

    series: list[_Series] = field(default_factory=list)
    step: int = 0
    alarm: Alarm | None = None
    width: int = 0
    """How many names the last row had. While that stays, it has no new loss."""

    def add(self, row: Mapping[str, Any]) -> None:
        if self.alarm is not None or "train/samples" not in row:
            return
        self.step = row["step"]
        if len(row) != self.width:
            self._find_losses(row)
        for each in self.series:
            if (loss := row.get(f"{each.prefix}loss")) is not None:
                self.alarm = self.alarm or each.add(row, loss)

    def _find_losses(self, row: Mapping[str, Any]) -> None:
        """The run's own, or one for each part of an `Alternate`, which reports its skips."""
        self.width, known = len(row), {each.prefix for each in self.series}
        named = (name.removesuffix("skipped") for name in row if name.endswith("/skipped"))
        self.series += [_Series(p) for p in named if f"{p}loss" in row and p not in known]

    def begin_again(self) -> None:
        """What follows may be of another loss, or of other data."""
        self.alarm = None
        for each in self.series:
            each.begin_again(forget=True)

    def end(self) -> None:
        """No more rows will come."""
        for each in self.series:
            self.alarm = self.alarm or each.alarm_at_end(self.step)

    def is_usual(self, row: Mapping[str, Any]) -> bool:
        """Whether a step's row is like those before the spike."""
        return all(each.is_usual(row) for each in self.series)

    def is_better_than_untrained(self, row: Mapping[str, Any]) -> bool:
        pairs = ((row.get(f"{each.prefix}loss", -1e300), each.untrained) for each in self.series)
        return not row["train/skipped"] and all(-math.inf < a <= b < math.inf for a, b in pairs)
