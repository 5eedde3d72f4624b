"""What `fit` remembers from launch to launch."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from treadle.engine.best import Goal, Standing


class FitMemory:
    """`stop_requested` is read when saving: a checkpoint can come before `fit` hears of it."""

    def __init__(self, stop_requested: Callable[[], bool]) -> None:
        self._stop_requested = stop_requested
        self.limits: list[Any] | None = None
        """The limits of the `fit` that is running."""
        self.stopped_under: list[Any] | None = None
        self.ended: list[list[Any]] = []
        """For each `fit` whose reason the step and the epoch do not show: its limits, and that."""
        self.standing: Standing | None = None
        self.earlier: list[tuple[int, Standing]] = []
        """Those of other goals, whose best checkpoints stay, each after the step when it ended."""
        self.asked: Goal | None = None
        """That of this launch's latest `fit`, which the run may have left long ago."""
        self.validated: dict[str, int] = {}
        self.peak_rate: float | None = None
        self.taken_over: tuple[int, list[str], bool] | None = None

    def note_stop(self) -> None:
        if self.limits is not None and self._stop_requested():
            self.stopped_under = self.limits

    def start_afresh(self, step: int, fits: Sequence[str], *, differs: bool) -> None:
        """Another run's best checkpoint is not this run's to keep, nor its end this run's.

        `fits` are those that the other run has begun, and `differs` compares the two scripts.
        """
        self.taken_over = (step, list(fits), differs)
        self.standing = self.stopped_under = self.peak_rate = None
        self.ended, self.earlier = [], []

    def follow(self, goal: Goal, step: int) -> Standing | None:
        """Go on towards a goal from where it was left. Returns a best that is left for it."""
        held = self.standing
        if held is not None and (held.name, held.sign) == (goal.name, goal.sign):
            return None
        self.standing = Standing(goal.name, goal.sign)
        for left_at, each in [*self.earlier]:
            if (each.name, each.sign) == (goal.name, goal.sign):
                self.earlier.remove((left_at, each))
                # Its patience did not see the steps since.
                self.standing = each if left_at == step else replace(each, bar=None, waited=0)
        if held is None or held.step is None:
            return None
        self.earlier.append((step, held))
        return held

    def forget(self, name: str) -> None:
        """Start best and patience afresh, if they followed this validation set."""
        self.validated.pop(name, None)
        if (held := self.standing) is not None and held.name.partition("/")[0] == name:
            self.standing = Standing(held.name, held.sign)
            self.earlier += [] if held.step is None else [(held.step, held)]
            self.ended = [each for each in self.ended if each[1] != "patience"]
        # Their checkpoints stay, and under this name no goal takes them up again.
        for _, each in self.earlier:
            if each.name.partition("/")[0] == name:
                each.name = f"/{each.name}"

    def best_steps(self, count: int) -> set[int]:
        """Those of the `count` best validations, by each goal that the run has had."""
        standings = (self.standing, *(each for _, each in self.earlier))
        return {step for each in standings if each for step in each.steps(count)}

    @property
    def best(self) -> Standing | None:
        goal = self.asked and (self.asked.name, self.asked.sign)
        earlier = (each for _, each in self.earlier if (each.name, each.sign) == goal)
        return next(earlier, self.standing)

    @property
    def best_step(self) -> int | None:
        return self.best.step if self.best else None

    def state_dict(self) -> dict[str, Any]:
        self.note_stop()
        return {
            "stopped_under": self.stopped_under,
            "ended": list(self.ended),
            "standing": self.standing and asdict(self.standing),
            "earlier": [[step, asdict(each)] for step, each in self.earlier],
            "validated": dict(self.validated),
            "peak_rate": self.peak_rate,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stopped_under = state["stopped_under"]
        self.ended = state["ended"]
        self.standing = state["standing"] and Standing(**state["standing"])
        self.earlier = [(step, Standing(**each)) for step, each in state["earlier"]]
        self.validated = state["validated"]
        self.peak_rate = state["peak_rate"]
