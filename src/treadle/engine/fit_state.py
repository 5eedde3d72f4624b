"""What `fit` remembers from launch to launch: the best validations, patience, and how it ended."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from treadle.diagnostics.spikes import SpikeDetector
from treadle.engine.fit_options import FitOptions, Goal


@dataclass
class EarlyStoppingState:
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


class Takeover(NamedTuple):
    """Where `start_from` carried on from another run."""

    step: int
    plans: Sequence[str]
    """The names of those that the other run had begun."""
    differs: bool
    """Whether its script was another."""


@dataclass
class Watch:
    """What `fit(recover=)` knows of the run."""

    detector: SpikeDetector
    since: int | None = None
    """The step before which it cannot go back. None until that has been saved."""
    needed: int | None = None
    """It may have to go back this far, so a checkpoint at or before this step must stay.

    It is None once the `fit` has finished.
    """


class FitState:
    """The checkpoint's field `fit`."""

    def __init__(self) -> None:
        self.stopped_under: list[Any] | None = None
        """The limits of the `fit` that `run.stop()` has ended."""
        self.ended: list[list[Any]] = []
        """For each `fit` whose reason the step and the epoch do not show: its limits, and that."""
        self.current: EarlyStoppingState | None = None
        self.earlier: list[tuple[int, EarlyStoppingState]] = []
        """Those of other goals, whose best checkpoints stay, each after the step when it ended."""
        self.validated: dict[str, int] = {}
        """By set, the step of its latest validation."""
        self.peak_rate: float | None = None
        self.watch: Watch | None = None
        self.takeover: Takeover | None = None
        self._goal: Goal | None = None
        """That of this launch's latest `fit`, which the run may have left long ago."""
        self._fitting: tuple[list[Any], Callable[[], bool]] | None = None

    @contextmanager
    def fitting(self, options: FitOptions, stop_requested: Callable[[], bool]) -> Iterator[None]:
        """`stop_requested` is read when saving: a checkpoint can come before `fit` hears of it."""
        self._fitting, self._goal = (options.limits, stop_requested), options.goal or self._goal
        try:
            yield
        finally:
            self._fitting = None

    def note_stop(self) -> None:
        if self._fitting is not None and self._fitting[1]():
            self.stopped_under = self._fitting[0]

    def take_over(self, takeover: Takeover) -> None:
        """Another run's best checkpoint is not this run's to keep, nor its end this run's."""
        self.takeover = takeover
        self.current = self.stopped_under = self.peak_rate = None
        self.ended, self.earlier = [], []
        self.watch_afresh(differs=takeover.differs)

    def needed_step(self) -> int | None:
        return self.watch.needed if self.watch else None

    def watch_afresh(self, *, differs: bool) -> None:
        """The steps so far cannot be done again: another run, or another script, made them."""
        if (watch := self.watch) is not None:
            watch.since = watch.needed = None
            if differs or watch.detector.alarm:
                watch.detector.begin_again()

    def follow(self, goal: Goal, step: int) -> EarlyStoppingState | None:
        """Go on towards a goal from where it was left. Returns a best that is left for it."""
        held = self.current
        if held is not None and (held.name, held.sign) == (goal.name, goal.sign):
            return None
        self.current = EarlyStoppingState(goal.name, goal.sign)
        for left_at, each in [*self.earlier]:
            if (each.name, each.sign) == (goal.name, goal.sign):
                self.earlier.remove((left_at, each))
                # Its patience did not see the steps since.
                self.current = each if left_at == step else replace(each, bar=None, waited=0)
        if held is None or held.step is None:
            return None
        self.earlier.append((step, held))
        return held

    def forget(self, name: str) -> None:
        """Start best and patience afresh, if they followed this validation set."""
        self.validated.pop(name, None)
        if (held := self.current) is not None and held.name.partition("/")[0] == name:
            self.current = EarlyStoppingState(held.name, held.sign)
            self.earlier += [] if held.step is None else [(held.step, held)]
            self.ended = [each for each in self.ended if each[1] != "patience"]
        # Their checkpoints stay, and under this name no goal takes them up again.
        for _, each in self.earlier:
            if each.name.partition("/")[0] == name:
                each.name = f"/{each.name}"

    def best_steps(self, count: int) -> set[int]:
        """Those of the `count` best validations, by each goal that the run has had."""
        goals = (self.current, *(each for _, each in self.earlier))
        return {step for each in goals if each for step in each.steps(count)}

    @property
    def goal(self) -> dict[str, Any] | None:
        """The one that was last asked for, as `run.json` has it."""
        found = self._goal or self.current
        return None if found is None else {"name": found.name, "sign": found.sign}

    @property
    def best(self) -> tuple[str, int, float] | None:
        """The metric's name, the step and the value, by the goal that was last asked for."""
        goal = self._goal and (self._goal.name, self._goal.sign)
        earlier = (each for _, each in self.earlier if (each.name, each.sign) == goal)
        found = next(earlier, self.current)
        if found is None or found.step is None or found.value is None:
            return None
        return found.name, found.step, found.value

    def state_dict(self) -> dict[str, Any]:
        self.note_stop()
        return {
            "stopped_under": self.stopped_under,
            "ended": list(self.ended),
            "standing": self.current and asdict(self.current),
            "earlier": [[step, asdict(each)] for step, each in self.earlier],
            "validated": dict(self.validated),
            "peak_rate": self.peak_rate,
            **({"watch": msgspec.to_builtins(self.watch)} if self.watch else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stopped_under, self.ended = state["stopped_under"], state["ended"]
        self.current = state["standing"] and EarlyStoppingState(**state["standing"])
        self.earlier = [(step, EarlyStoppingState(**each)) for step, each in state["earlier"]]
        self.validated, self.peak_rate = state["validated"], state["peak_rate"]
        self.watch = msgspec.convert(state.get("watch"), Watch | None)
