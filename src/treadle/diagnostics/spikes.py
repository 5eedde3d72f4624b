"""Telling a loss spike from noise, from a hard batch, and from a loss that drifts.

Every measure is a median, so that the outliers which it is to find do not move it.
"""

import math
import operator
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

PATIENCE = 16
"""The steps for which the loss must stay high."""
WINDOW = 40
"""The steps within which that must follow the jump."""

_FEWEST_HIGH = 12
_LEVEL_STEPS, _NOISE_STEPS, _STEPS_PER_UPDATE = 20, 100, 8
# A margin is the most of these: steps of noise, a share of the loss, and one of its fall so far.
_NOISES, _SHARE_OF_LEVEL, _SHARE_OF_PROGRESS = 6, 0.2, 0.03
_NORM_FACTOR = 10
# After a jump of so many margins, a loss that stays a part of one margin higher shows harm.
_GROSS, _PART_OF_MARGIN = 10, 0.25
_MOST_SKIPPED = 24


class Alarm(NamedTuple):
    first: int
    """The step that is most likely at fault."""
    step: int
    """The one whose row settled it."""
    text: str


class _Jump(NamedTuple):
    step: int
    size: float
    """In margins."""
    loss: float
    level: float
    bar: float
    """A later loss above this is high."""


@dataclass
class _Series:
    """One loss, with its gradient's norm."""

    prefix: str
    start: float | None = None
    """The level at which the run began."""
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    unused: int = 0
    """The losses that have come since the following four were computed."""
    level: float = 0.0
    margin: float = math.inf
    ceiling: float = math.inf
    norm_ceiling: float = math.inf
    rate: float = math.inf
    jumps: list[_Jump] = field(default_factory=list)
    """The first step of each recent stretch of outliers."""
    latest: list[float] = field(default_factory=list)
    """The losses that followed."""
    was_outlier: bool = False
    skipped: int = 0
    """The latest updates that the learner itself has skipped."""

    def add(self, row: Mapping[str, Any], loss: float) -> Alarm | None:
        step, prefix = row["step"], self.prefix
        if (rate := row.get(f"{prefix}lr", 0.0)) > 2 * self.rate and self.start is not None:
            self.begin_again()  # A schedule's warm restart is meant to raise the loss.
        self.rate = rate or math.inf
        self.skipped = self.skipped + 1 if row.get(f"{prefix}skipped") else 0
        if self.skipped > _MOST_SKIPPED:
            return Alarm(step - _MOST_SKIPPED, step, f"{prefix}grad_norm was not finite")
        norm = 0.0 if self.skipped else row.get(f"{prefix}grad_norm", 0.0)
        loss = loss if math.isfinite(loss) else math.inf
        is_high = loss > self.ceiling or loss == math.inf
        is_outlier = is_high or norm > self.norm_ceiling
        if is_outlier and not self.was_outlier:
            self._note_jump(step, loss, norm)
        if self.jumps:
            self.jumps = [each for each in self.jumps if step - each.step < WINDOW]
            self.latest = [*self.latest[1 - PATIENCE :], loss]
            if any(step - each.step >= PATIENCE and self._stays_high(each) for each in self.jumps):
                return self._alarm(step)
        self.was_outlier = is_outlier and bool(self.jumps)
        if not (is_high and self.jumps):
            self._learn(loss, norm)
        return None

    def _note_jump(self, step: int, loss: float, norm: float) -> None:
        """A loss that creeps over the ceiling is no jump, and moves the ceiling with it."""
        rise = (loss - self.losses[-1]) / self.margin if self.losses else 0.0
        size = loss if loss == math.inf else max(rise, norm / self.norm_ceiling)
        if size > 1:
            is_gross = size > _GROSS and len(self.losses) >= _STEPS_PER_UPDATE
            bar = self.level + _PART_OF_MARGIN * self.margin if is_gross else self.ceiling
            self.jumps.append(_Jump(step, size, loss, self.level, min(bar, sys.float_info.max)))

    def _stays_high(self, jump: _Jump) -> bool:
        highs = [loss > jump.bar for loss in self.latest]
        return highs[-1] and sum(highs) >= _FEWEST_HIGH

    def _learn(self, loss: float, norm: float) -> None:
        self.losses.append(loss)
        if 0 < norm < math.inf:
            self.norms.append(norm)
        self.unused += 1
        if self.unused < _STEPS_PER_UPDATE:
            return
        losses = self.losses = self.losses[-_NOISE_STEPS:]
        self.norms, self.unused = self.norms[-_LEVEL_STEPS:], 0
        if self.start is None:
            self.start = median(losses[:3])
        level = self.level = median(losses[-_LEVEL_STEPS:])
        # From one step to the next, so that a falling loss does not count as noise.
        noise = median(map(abs, map(operator.sub, losses[1:], losses)))
        # The losses of a game, such as a GAN's, swing by their own size while all is well.
        swing = 4 * max(abs(self.start), abs(level)) if self.prefix.count("/") > 1 else 0.0
        shares = _SHARE_OF_LEVEL * abs(level), _SHARE_OF_PROGRESS * (self.start - level)
        self.margin = max(_NOISES * noise, swing, *shares) or math.inf
        self.ceiling = level + self.margin
        self.norm_ceiling = _NORM_FACTOR * median(self.norms) if self.norms else math.inf

    def begin_again(self, *, forget: bool = False) -> None:
        """Until the new level is known, a loss is high only above the run's first, if at all."""
        self.ceiling = math.inf if forget else self.untrained
        self.losses, self.norms, self.unused = self.losses[-1:], [], 0
        self.jumps, self.norm_ceiling = [], math.inf

    @property
    def untrained(self) -> float:
        """A loss above this is worse than the run's first."""
        return math.inf if self.start is None else max(self.start, self.level) + self.margin

    def alarm_at_end(self, step: int) -> Alarm | None:
        """No later step will show whether the loss falls back, so a gross jump is enough."""
        for each in self.jumps if not 0 < self.skipped < 4 else ():
            is_high = all(loss > each.bar for loss in self.latest[each.step - step - 1 :][-2:])
            is_gross = each.loss > self.untrained or each.loss == math.inf
            if is_high and is_gross and step - each.step < PATIENCE:
                return self._alarm(step)
        return None

    def _alarm(self, step: int) -> Alarm:
        jump = max(self.jumps, key=lambda each: each.size)
        to = f"{jump.loss:.3g}" if jump.loss < math.inf else "a value that is not finite"
        what = f"{self.prefix}loss went from {jump.level:.3g} to {to}"
        if jump.loss <= jump.bar:
            what = f"{self.prefix}grad_norm jumped, and then the loss rose"
        return Alarm(jump.step, step, what)

    def is_usual(self, row: Mapping[str, Any]) -> bool:
        loss, norm = (row.get(self.prefix + name, 0.0) for name in ("loss", "grad_norm"))
        is_finite = math.isfinite(loss) and not row.get(f"{self.prefix}skipped")
        return is_finite and loss <= self.ceiling and norm <= self.norm_ceiling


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
