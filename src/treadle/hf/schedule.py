"""A named schedule, whose length and warm-up can come from `fit`'s limits."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from treadle.core.arguments import optional_whole_number, whole_number
from treadle.core.settings import same
from treadle.errors import UsageError, choices, counted
from treadle.learners.protocol import Work
from treadle.torch import _compat

_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda left: 1.0,
    "linear": lambda left: left,
    "cosine": lambda left: 0.5 * (1 - math.cos(math.pi * left)),
}


@dataclass(frozen=True)
class Curve:
    """The Trainer's schedule of that name. `warmup` and `length` are in steps."""

    name: str
    warmup: int
    length: int

    def factor(self, done: int) -> float:
        if done < self.warmup:
            return done / self.warmup
        return _DECAYS[self.name](max(0, self.length - done) / max(1, self.length - self.warmup))

    def __str__(self) -> str:
        over = "" if self.name == "constant" else f" over {counted(self.length, 'step')}"
        return f"{self.name}{over} with a warm-up of {counted(self.warmup, 'step')}"


class NamedSchedule:
    """Drives a `LambdaLR` for each optimizer. The curve is fixed when training begins."""

    def __init__(
        self, optimizers: Sequence[Optimizer], name: str, warmup: Any, total_steps: Any
    ) -> None:
        if name not in _DECAYS:
            raise UsageError(f"There is no scheduler {name!r}. {choices(name, _DECAYS)}")
        is_share = isinstance(warmup, numbers.Real) and 0 <= float(warmup) < 1
        what = "warmup, unless it is a share of the run below 1,"
        self._name, self._warmup = name, float(warmup) if is_share else whole_number(what, warmup)
        self._total_steps = optional_whole_number("total_steps", total_steps)
        self._curve = Curve("constant", 0, 0)
        self._limits: str | None = None
        """Those of the `fit` that gave the curve its length."""
        self._begun: tuple[Curve, str | None] | None = None
        self.schedulers = [
            LambdaLR(each, lambda done: self._curve.factor(done)) for each in optimizers
        ]

    def begin(self, work: Work) -> None:
        """Take up the curve for this work. Past steps must have had its rates."""
        if work.is_over:
            return
        old, new = self._curve, self._curve_for(work)
        done = self.schedulers[0].last_epoch
        # Under the same limits, another length comes from a change that the run has accepted: of
        # the data, or of the processes.
        limits = None if self._total_steps else work.name or self._limits
        stretched = limits is not None and limits == self._limits and old == self._over(old.length)
        past = (same(old.factor(step), new.factor(step)) for step in range(done))
        text = f"the schedule was {old} and is now {new}"
        if old != new and not stretched and not all(past) and not work.may_change("schedule", text):
            raise UsageError(
                f"The run cannot go on from step {done:,}, since its past rates would be others: "
                f"{text}. Put the limits and the schedule back, or use a new directory. To go on "
                "along the new one, pass Run(allow_changes=['schedule']). To train in several "
                "fits along one schedule, give hf.Learner total_steps= from the start."
            )
        self._begun = new, limits
        self.follow()

    def follow(self) -> None:
        """Give the next step the rate of the latest work's curve.

        A run that goes back may have restored a checkpoint from before that work began.
        """
        old, (self._curve, self._limits) = self._curve, self._begun or (self._curve, self._limits)
        for scheduler in self.schedulers if old != self._curve else ():
            _compat.silence_order_warning(scheduler)
            scheduler.last_epoch -= 1
            scheduler.step()

    def _curve_for(self, work: Work) -> Curve:
        goes_on = work.name in (None, self._limits)
        length = self._total_steps or work.last_step or (self._curve.length if goes_on else 0)
        if not length and (self._name != "constant" or 0 < self._warmup < 1):
            raise UsageError(
                "The schedule needs the run's length, which is not known: the limits or the data "
                "do not give it. Write fit(steps=...), or hf.Learner(..., total_steps=...)."
            )
        return self._over(length)

    def _over(self, length: int) -> Curve:
        warmup = math.ceil(self._warmup * length) if self._warmup < 1 else int(self._warmup)
        return Curve(self._name, warmup, length)

    def state(self) -> dict[str, Any]:
        return {"curve": asdict(self._curve), "limits": self._limits}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._curve, self._limits = Curve(**state["curve"]), state["limits"]
