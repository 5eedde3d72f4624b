"""The stream of workloads that `fit` executes."""

import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, cast

from treadle.core.distributed import Group
from treadle.core.signals import PAUSE, Requests
from treadle.engine.best_weights import BestWeights
from treadle.engine.checkpointer import Saver
from treadle.engine.fit_memory import FitMemory
from treadle.engine.fitting.endless import EpochWatch
from treadle.engine.fitting.options import Options, Reason
from treadle.engine.state import Progress
from treadle.engine.workloads import Checkpoint, Glance, Leg, Validate, Workload
from treadle.errors import UsageError
from treadle.learners.protocol import Learner
from treadle.learners.schedules import watched_value

Stream = Generator[Workload, Any, None]


@dataclass
class Plan:
    """Each turn looks at what is due now, so a resumed run needs no path of its own."""

    options: Options
    memory: FitMemory
    progress: Progress
    learner: Learner
    saver: Saver
    best: BestWeights
    requests: Requests
    group: Group
    note: Callable[[str], None]
    epoch_watch: EpochWatch
    reason: Reason = "paused"
    _saved_for: tuple[int, Reason | None] | None = None

    def __post_init__(self) -> None:
        if self.options.min_lr is not None and self.learner.learning_rate() is None:
            raise UsageError("min_lr needs a learner with a learning rate. Use another limit.")
        self._started = self._saved_at = self._now()
        self._first_step = self.progress.step

    def workloads(self) -> Stream:
        """Returning before the end is a pause, for which the executor saves."""
        if (earlier := self._ended_earlier()) is not None:
            # A script may call `fit` several times. One that is over must not disturb the next.
            if self.options.checkpoint is not None and self.saver.unsaved():
                yield Checkpoint()
            self.reason = earlier
            return
        self._take_up_memory()
        self.epoch_watch.announce(self.note)
        while not self._leaving():
            reason = self._reason()
            if reason is None and self._seconds_left() <= 0 < self.progress.step - self._first_step:
                self.requests.ask(PAUSE)
            elif due := self._sets(on_cadence=True):
                yield from self._validate(due, on_cadence=True)
            elif reason is not None and (rest := self._sets(on_cadence=False)):
                yield from self._validate(rest, on_cadence=False)
            elif self._must_remember(reason) and self._ended_earlier() is None:
                self.memory.ended.append([self.options.limits, reason])
            elif self._checkpoint_due(reason):
                self._saved_for = (self.progress.step, reason)
                yield Checkpoint(wait=reason is not None)
                self._saved_at = self._now()
            elif reason is not None:
                self.reason = reason
                self.epoch_watch.check(finished=True)
                return
            else:
                yield self._train()

    def _ended_earlier(self) -> Reason | None:
        """Why a `fit` with these limits is over, if the run has finished it or gone past it."""
        options, progress = self.options, self.progress
        for limits, reason in self.memory.ended:
            if limits == options.limits:
                return cast(Reason, reason)
        position = (progress.epoch, progress.step > 0 and not progress.at_epoch_end)
        if options.epochs is not None and position > (options.epochs, False):
            return "epochs"
        return "steps" if options.steps is not None and progress.step > options.steps else None

    def _must_remember(self, reason: Reason | None) -> bool:
        """Whether the step and the epoch would not show it, once a later `fit` has moved them."""
        if reason == "steps":
            return self.options.epochs is not None
        return reason not in (None, "epochs")

    def _take_up_memory(self) -> None:
        memory, goal = self.memory, self.options.goal
        if memory.stopped_under != self.options.limits:
            memory.stopped_under = None
        if goal is not None and (held := memory.follow(goal, self.progress.step)) is not None:
            self.note(f"The best was chosen by {held.name}. That checkpoint stays.")

    def _leaving(self) -> bool:
        self.requests.agree()
        self.memory.note_stop()
        return self.requests.leaving

    def _reason(self) -> Reason | None:
        options, standing = self.options, self.memory.standing
        if self.memory.stopped_under is not None:
            return "stopped"
        if options.patience is not None and standing and standing.waited >= options.patience:
            return "patience"
        if options.min_lr is not None and self._rate_is_spent(options.min_lr):
            return "min_lr"
        if options.epochs is not None and self.progress.epoch >= options.epochs:
            return "epochs"
        if options.steps is not None and self.progress.step >= options.steps:
            return "steps"
        return None

    def _rate_is_spent(self, least: float) -> bool:
        rate = self.learner.learning_rate() or 0.0
        peak = self.memory.peak_rate = max(rate, self.memory.peak_rate or 0.0)
        return rate <= least < peak

    def _sets(self, *, on_cadence: bool) -> list[str]:
        """The sets not yet validated at this step: those that are due, or all."""
        return [
            name
            for name, cadence in self.options.validate.items()
            if self.memory.validated.get(name) != self.progress.step
            and (not on_cadence or cadence.due(self.progress))
        ]

    def _validate(self, names: list[str], *, on_cadence: bool) -> Stream:
        reply = yield Validate(*names) if on_cadence else Glance(*names)
        goal, standing = self.options.goal, self.memory.standing
        value = watched_value(goal.name, reply.metrics, names, "best") if goal else None
        self.memory.validated.update(dict.fromkeys(names, reply.step))
        if goal is None or standing is None or value is None:
            return
        count = self.options.keep.best
        is_best = standing.consider(goal, reply.step, value, count, on_cadence=on_cadence)
        if reply.step in standing.steps(count):
            self._saved_for = None
        if is_best and (self.options.checkpoint is None or not count):
            self.best.keep_in_memory()

    def _checkpoint_due(self, reason: Reason | None) -> bool:
        # A checkpoint's handler may itself move the run, which must not call for another.
        if self.options.checkpoint is None or self._saved_for == (self.progress.step, reason):
            return False
        if not self.saver.unsaved():
            return False
        step = self.progress.step
        if reason is not None or step in self.memory.best_steps(self.options.keep.best):
            return True
        due = any(each.due(self.progress) for each in self.options.saves)
        return step > self._first_step and (due or self._seconds_to_checkpoint() <= 0)

    def _train(self) -> Leg:
        stops = [cadence.next_step(self.progress.step) for cadence in self.options.cadences]
        until = min((s for s in (*stops, self.options.steps) if s is not None), default=None)
        seconds = max(0.0, min(self._seconds_left(), self._seconds_to_checkpoint()))
        return Leg(until=until, when=self._something_is_due, seconds=seconds)

    def _something_is_due(self, run: Any) -> bool:
        self.epoch_watch.check()
        if self.progress.at_epoch_end and any(c.due(self.progress) for c in self.options.cadences):
            return True
        return self._reason() is not None

    def _seconds_left(self) -> float:
        limit = self.options.max_time
        return math.inf if limit is None else self._started + limit - self._now()

    def _seconds_to_checkpoint(self) -> float:
        minutes = self.options.checkpoint.minutes if self.options.checkpoint else None
        return math.inf if minutes is None else self._saved_at + 60 * minutes - self._now()

    def _now(self) -> float:
        """The main process's clock, so that all processes decide alike."""
        return self.group.gather(time.monotonic())[0]
