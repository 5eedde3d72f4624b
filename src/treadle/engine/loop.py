"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from treadle.core.distributed import Group
from treadle.core.signals import TIME_UP, Requests
from treadle.data.source import DataIterator, LoadedStep
from treadle.engine.events import Events, Filter
from treadle.engine.recorder import Ledger, Summary
from treadle.engine.script_state import ScriptState
from treadle.engine.settling import Entry
from treadle.engine.state import Progress
from treadle.engine.workloads import Leg, Train, Trained
from treadle.errors import StepError, UsageError, warn
from treadle.learners.protocol import Learner, Step
from treadle.metrics.aggregation import LogCapture
from treadle.metrics.reducers import Sum

_MOST_SAMPLES_NAMED = 64


@dataclass
class Loop:
    """Does `Train` workloads. `attend` is called before each step, and says if it did anything."""

    learner: Learner
    feed: DataIterator
    progress: Progress
    events: Events
    ledger: Ledger
    requests: Requests
    group: Group
    script: ScriptState
    attend: Callable[[], bool] = lambda: False
    failed_to_load: Callable[[Exception], None] = lambda error: None
    active: bool = False
    under_way: list[int] | None = None
    """The present `Train`, as `Progress.cut_short` has it."""
    _announced: bool = False
    _checked: bool = False
    _watched: dict[str, list[Filter]] = field(default_factory=dict)

    def train(self, workload: Train, run: Any) -> tuple[Trained, bool]:
        """The reply, and whether the workload reached its own end."""
        if self.active:
            raise UsageError(
                "A handler cannot train. Use run.execute(plan) to decide what is next."
            )
        self.script.inventory.check_consistent()
        summary = Summary()
        self._watched = self._watched_anywhere()
        self.active = True
        try:
            with self.ledger.training(None if isinstance(workload, Leg) else summary):
                complete = self._steps(workload, run)
        finally:
            self.active, self.under_way = False, None
        self.requests.agree()
        self.requests.withdraw(TIME_UP)
        metrics = summary.compute()
        return Trained(self.progress.step, metrics, summary.per_step, self.requests.stop), complete

    def _steps(self, workload: Train, run: Any) -> bool:
        progress = self.progress
        target = self._target(workload)
        seconds = workload.seconds if isinstance(workload, Leg) else math.inf
        deadline = time.monotonic() + seconds
        interrupted = self.requests.agree()
        while progress.step < target:
            if self.attend():
                interrupted = self.requests.agree()
            self.script.inventory.roll_back_validation()
            if interrupted or not self._begin_epoch():
                return False
            entry = self._step()
            self.ledger.add(entry)
            watched = self._call_handlers(entry)
            if not self._checked and self.feed.context.check_storable is not None:
                self.script.check_storable()
                self._checked = True
            now = time.monotonic()
            if self.ledger.due(now):
                self.ledger.publish(wait=False)
            if now >= deadline:
                self.requests.ask(TIME_UP)
            interrupted = self.requests.agree() if watched else self.requests.poll()
            if self._condition_holds(workload, run):
                break
        return True

    def _target(self, workload: Train) -> float:
        """A script that is launched again asks for the same steps, of which some have been made."""
        progress, steps = self.progress, workload.steps
        cut_short, progress.cut_short = progress.cut_short, None
        if steps is None:
            return math.inf if workload.until is None else workload.until
        anew = [steps, progress.step + steps]
        self.under_way = cut_short if cut_short and cut_short[0] == steps else anew
        return self.under_way[1]

    def _condition_holds(self, workload: Train, run: Any) -> bool:
        if workload.when is None:
            return False
        if self.group.size > 1 and not isinstance(workload, Leg):
            self.ledger.settle()
        return bool(workload.when(run))

    def _begin_epoch(self) -> bool:
        """Fire `epoch_start` if it is due, and say whether to go on."""
        if self.progress.epochs_begun > self.progress.epoch:
            return True
        self.progress.epochs_begun = self.progress.epoch + 1
        occurrences = [("epoch_start", self.progress.epochs_begun)]
        watched = self._settle_if_watched(occurrences)
        self.events.fire(occurrences)
        # Saving for a signal now would put what the handlers changed into the last step's
        # checkpoint, which may be the best. So the step is made first.
        return not (watched and self.requests.agree() and self.requests.signal is None)

    def _step(self) -> Entry:
        """Load the next step, learn from it, and move the run on."""
        progress, reading = self.progress, self.feed.context
        started = time.perf_counter()
        self.script.inventory.roll_back_validation()
        try:
            drawn = self.script.inventory.load_data(lambda: self.feed.next(progress.position))
        except Exception as error:
            self.failed_to_load(error)
            raise
        times = {"time/data_seconds": time.perf_counter() - started}
        if not self._announced:
            self._announce(drawn)
        number, ends_epoch = progress.step + 1, progress.ends_epoch(drawn.after)
        if ends_epoch:
            self.feed.close()
        sizes = [*map(len, drawn.indices)]
        count, size = len(sizes), sum(sizes)
        own, fillers = reading.own_and_fillers(drawn)
        step = Step(number, own, count, size, ends_epoch, reading.seeds, True, fillers, sizes)
        progress.half_done = "a step is under way or has raised an error"
        try:
            with LogCapture() as capture:
                updates = self.learner.step(step)
        except StepError as error:
            raise StepError(f"Step {number} failed on {_samples(drawn)}. {error}") from error
        except Exception as error:
            error.add_note(f"It was raised in step {number}, on {_samples(drawn)}.")
            raise
        progress.move(drawn.after, steps=1)
        progress.half_done = None
        samples = sum([micro_batch.samples for micro_batch in own])
        logged = capture.release() if capture.logged else capture.logged
        if drawn.counts:
            logged = [*logged, *((name, Sum(count)) for name, count in drawn.counts.items())]
        return Entry(number, progress.epoch, ends_epoch, samples, updates, logged, times)

    def _call_handlers(self, entry: Entry) -> bool:
        """Say whether a handler may have run, whose requests then take effect at this step."""
        if not (entry.ends_epoch or self._watched["step"] or self.events.has_handlers("step")):
            return False
        occurrences = [("step", entry.step)]
        if entry.ends_epoch:
            occurrences.append(("epoch", entry.epoch))
        watched = self._settle_if_watched(occurrences)
        self.events.fire(occurrences)
        if watched and self.group.size > 1:
            self._watched = self._watched_anywhere()
        return watched

    def _watched_anywhere(self) -> dict[str, list[Filter]]:
        names = ("epoch_start", "step", "epoch")
        everyone = self.group.gather({name: self.events.filters(name) for name in names})
        return {name: [each for filters in everyone for each in filters[name]] for name in names}

    def _settle_if_watched(self, occurrences: list[tuple[str, int]]) -> bool:
        """Say whether a handler may be called.

        Merging metrics takes all processes, and a handler may read them on one only. So on
        several, they are merged ahead of any process's handler.
        """
        if self.group.size == 1:
            return True
        watched = any(f.passes(count) for name, count in occurrences for f in self._watched[name])
        if watched:
            self.ledger.settle()
        return watched

    def _announce(self, drawn: LoadedStep) -> None:
        self._announced = True
        self.feed.context.note(f"Step {self.progress.step + 1:,} has {self.feed.describe(drawn)}.")
        idle = self.group.size - len(drawn.indices)
        if idle > 0 and self.group.rank == 0:
            warn(
                "idle-processes",
                f"{idle} of {self.group.size} processes have no micro-batch and will idle. "
                "Make the micro-batches smaller, or put more of them in a step.",
            )


def _samples(drawn: LoadedStep) -> str:
    indices = [int(index) for part in drawn.indices for index in part]
    more = len(indices) - _MOST_SAMPLES_NAMED
    tail = f" and {more} more, which run.samples(step) lists" if more > 0 else ""
    return f"the samples {indices[:_MOST_SAMPLES_NAMED]}{tail}"
