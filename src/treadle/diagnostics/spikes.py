"""Telling a loss spike from noise, from a hard batch, and from a loss that drifts.

Every measure is a median, so that the outliers which it is to find do not move it.
"""

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

PATIENCE = 16
"""The steps for which the loss must stay high."""
LEARNT = 4
"""The low losses in a row which show that data can be learnt."""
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
# A loss has been learnt once it has come this share of the way from the first one to the level.
_SHARE_LEARNT = 0.3
# On data that is merely new, a model that is sure of itself does worse than an untrained one: by
# the first factor as a rule, and by the second at most.
_NEW_DATA_FACTOR, _MOST_TO_LEARN = 4, 30
# A gradient swamps the earlier ones at so many times the root of their summed squares, which fade
# as in Adam. The first is for a run that is still learning, and whose loss has jumped too.
_SWAMPS_LEARNING, _SWAMPS_ANY, _FADING = 8, 100, 0.999


class Alarm(NamedTuple):
    first: int
    """The step that is most likely at fault."""
    step: int
    """The one whose row settled it."""
    text: str
    is_gross: bool = False
    """Whether the jump was too large for bad luck."""
    fell_back: bool = False
    """Whether only the gradient tells of harm."""
    is_easing: bool = False
    """Whether the loss is falling again, from a height that sound data can give."""


class _Jump(NamedTuple):
    step: int
    size: float
    """In margins."""
    loss: float
    level: float
    bar: float
    """A later loss above this is high."""
    ceiling: float
    """The highest usual loss on the weights before it."""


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
    squares: float = 0.0
    """The fading sum of the squared norms."""
    swamping: _Jump | None = None
    """A step after which Adam's updates are tiny: the loss need not rise, but it stops falling."""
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
        if self.swamping is None and f"{prefix}clipped" not in row:
            self.swamping = self._find_swamping(step, loss, norm)
        if self.jumps:
            self.jumps = [each for each in self.jumps if step - each.step < WINDOW]
            self.latest = [*self.latest[1 - PATIENCE :], loss]
            if any(self._stays_high(each, step - each.step) for each in self.jumps):
                return self._alarm(step)
        if self.swamping and step - self.swamping.step >= (WINDOW if is_high else PATIENCE):
            return self._swamped(step, loss)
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
            bar = min(bar, sys.float_info.max)
            self.jumps.append(_Jump(step, size, loss, self.level, bar, self.ceiling))

    def _find_swamping(self, step: int, loss: float, norm: float) -> _Jump | None:
        losses, count = self.losses, len(self.norms)
        if not (count and norm):
            return None
        # A few earlier gradients may all be small by chance.
        ratio = norm / math.sqrt(self.squares) * min(count / 4, 1) if self.squares else 0.0
        if step == 2 and ratio < 1 / 200 and losses[0] > 100 * abs(loss):
            return _Jump(1, math.inf, losses[0], loss, _GROSS * abs(loss), _GROSS * abs(loss))
        if ratio <= _SWAMPS_LEARNING:
            return None
        is_settled = count >= _STEPS_PER_UPDATE
        ceiling = self.ceiling if is_settled else _GROSS * max(map(abs, losses))
        if (loss > ceiling and self._is_learning()) or (is_settled and ratio > _SWAMPS_ANY):
            return _Jump(step, math.inf, loss, median(losses[-_LEVEL_STEPS:]), ceiling, ceiling)
        return None

    def _is_learning(self) -> bool:
        """Whether the loss is falling, or it is too early to say."""
        if len(losses := self.losses[-2 * _LEVEL_STEPS :]) < 2 * _LEVEL_STEPS:
            return True
        return median(losses[:_LEVEL_STEPS]) - median(losses[_LEVEL_STEPS:]) > _noise(losses)

    def _stays_high(self, jump: _Jump, age: int) -> bool:
        """A loss that is only a little higher has twice as long to fall back."""
        bar = jump.bar if age >= 2 * PATIENCE else min(jump.ceiling, sys.float_info.max)
        highs = [loss > bar for loss in self.latest]
        return age >= PATIENCE and highs[-1] and sum(highs) >= _FEWEST_HIGH

    def _learn(self, loss: float, norm: float) -> None:
        self.losses.append(loss)
        if 0 < norm < math.inf:
            self.norms.append(norm)
            self.squares = _FADING * self.squares + norm * norm
        self.unused += 1
        if self.unused < _STEPS_PER_UPDATE:
            return
        losses = self.losses = self.losses[-_NOISE_STEPS:]
        self.norms, self.unused = self.norms[-_LEVEL_STEPS:], 0
        if self.start is None:
            self.start = median(losses[:3])
        level = self.level = median(losses[-_LEVEL_STEPS:])
        # The losses of a game, such as a GAN's, swing by their own size while all is well.
        swing = 4 * max(abs(self.start), abs(level)) if self.prefix.count("/") > 1 else 0.0
        shares = _SHARE_OF_LEVEL * abs(level), _SHARE_OF_PROGRESS * (self.start - level)
        self.margin = max(_NOISES * _noise(losses), swing, *shares) or math.inf
        self.ceiling = level + self.margin
        self.norm_ceiling = _NORM_FACTOR * median(self.norms) if self.norms else math.inf

    def begin_again(self, *, forget: bool = False) -> None:
        """Until the new level is known, a loss is high only above the run's first, if at all."""
        self.ceiling = math.inf if forget else self.untrained
        self.losses, self.norms, self.unused = self.losses[-1:], [], 0
        self.jumps, self.norm_ceiling, self.swamping = [], math.inf, None

    @property
    def untrained(self) -> float:
        """A loss above this is worse than the run's first."""
        return math.inf if self.start is None else max(self.start, self.level) + self.margin

    def alarm_at_end(self, step: int) -> Alarm | None:
        """No later step will show whether the loss falls back, so a gross jump is enough."""
        for each in self.jumps if not 0 < self.skipped < 4 else ():
            is_high = all(loss > each.bar for loss in self.latest[each.step - step - 1 :][-2:])
            is_gross = each.loss > self.untrained or each.loss == math.inf
            if is_high and is_gross and step - each.step < 2 * PATIENCE:
                return self._alarm(step)
        return self._swamped(step, self.losses[-1]) if self.swamping else None

    def _swamped(self, step: int, loss: float) -> Alarm:
        jump = self.swamping
        assert jump is not None
        self.ceiling = jump.ceiling
        what = f"{self.prefix}grad_norm dwarfed all others, at a loss of {jump.loss:.3g}"
        return Alarm(jump.step, step, what, is_gross=True, fell_back=loss <= jump.bar)

    def _alarm(self, step: int) -> Alarm:
        jump = max(self.jumps, key=lambda each: each.size)
        if self.swamping and self.swamping.step < jump.step:
            jump = self.swamping
        self.ceiling = jump.ceiling
        to = f"{jump.loss:.3g}" if jump.loss < math.inf else "a value that is not finite"
        what = f"{self.prefix}loss went from {jump.level:.3g} to {to}"
        if jump.loss <= jump.bar:
            what = f"{self.prefix}grad_norm jumped, and then the loss rose"
        is_easing = self.latest[-1] < jump.loss < _MOST_TO_LEARN * abs(self.untrained)
        return Alarm(jump.step, step, what, is_gross=jump.size > _GROSS, is_easing=is_easing)

    def has_learnt(self, rows: Sequence[Mapping[str, Any]]) -> bool:
        """Whether the loss gets well below the run's first, as it never does on noise."""
        if self.start is None:
            return False
        low = self.start - _SHARE_LEARNT * (self.start - self.level)
        lows = (row.get(f"{self.prefix}loss", math.inf) < low for row in rows)
        return any(is_low and len([*run]) >= LEARNT for is_low, run in itertools.groupby(lows))

    def may_be_new_data(self, row: Mapping[str, Any]) -> bool:
        loss = row.get(f"{self.prefix}loss", self.level)
        most = self.untrained + _NEW_DATA_FACTOR * abs(self.start or 0.0)
        return -math.inf < loss <= most < math.inf and not row.get(f"{self.prefix}skipped")

    def is_usual(self, row: Mapping[str, Any]) -> bool:
        loss, norm = (row.get(self.prefix + name, 0.0) for name in ("loss", "grad_norm"))
        is_finite = math.isfinite(loss) and not row.get(f"{self.prefix}skipped")
        return is_finite and loss <= self.ceiling and norm <= self.norm_ceiling


def _noise(losses: Sequence[float]) -> float:
    """From one step to the next, so that a falling loss does not count as noise."""
    return median(abs(b - a) for a, b in itertools.pairwise(losses))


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

    def has_learnt(self, rows: Sequence[Mapping[str, Any]]) -> bool:
        """Whether the run came to do well on these steps."""
        return all(each.has_learnt(rows) for each in self.series)

    def may_be_new_data(self, row: Mapping[str, Any]) -> bool:
        """Whether a step's loss is no more than a sound model has on data of a new kind."""
        return all(each.may_be_new_data(row) for each in self.series)
