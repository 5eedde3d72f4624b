"""Turning steps' metrics into rows, summaries and totals, without waiting at every step."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from treadle.core import frameworks
from treadle.core.distributed import Group
from treadle.engine.events import BUILT_IN
from treadle.engine.settling import Block, Entry, blocks, fetch, finished, full_name
from treadle.engine.settling import Row as Row
from treadle.engine.state import Progress
from treadle.errors import StepError
from treadle.metrics.accumulator import MetricAccumulator
from treadle.metrics.aggregation import LogCapture, has_listeners
from treadle.metrics.metric import fetched, is_storable
from treadle.metrics.reducers import Last
from treadle.metrics.throughput import Stopwatch
from treadle.metrics.values import NUMBER, MetricValues, scalars
from treadle.storage.rundir.history import AFTER_CHECKPOINT

MOST_SKIPPED_IN_A_ROW = 25

# Values wait on the device for this many steps or, on one process, this long.
_MOST_STEPS = 128
_MOST_SECONDS = 0.25


@dataclass
class Summary:
    """The metrics of one `Train` workload."""

    tally: MetricAccumulator = field(default_factory=MetricAccumulator)
    per_step: list[Row] = field(default_factory=list)

    def compute(self) -> MetricValues:
        return self.tally.compute(sum(row["train/samples"] for row in self.per_step))


class Ledger:
    """Entries are settled, which reads their values, and then published, as rows.

    A row is not published while handlers may add to it. A checkpoint that one of them saves holds
    the row, so that the others can complete it after a resume.
    """

    def __init__(
        self, group: Group, progress: Progress, publish: Callable[[list[tuple[str, Row]]], None]
    ) -> None:
        self.latest = MetricValues()
        self.last_epoch = MetricValues()
        self.totals: dict[str, float] = MetricValues(loss=0.0, samples=0, seconds=0.0)
        self.lost_rows = False
        """Whether a metric raised an error, so that some steps have no row."""
        self._group = group
        self._progress = progress
        self._publish = publish
        self._entries: list[Entry] = []
        self._added = 0
        self._unpublished: list[tuple[str, Row]] = []
        self._published_at = time.monotonic()
        self._summary: Summary | None = None
        self._epoch = MetricAccumulator()
        self._streaks: dict[str, int] = {}
        self._failure: StepError | None = None
        self._watch = Stopwatch()
        self._counted = 0.0
        self._times: Row = {}
        self._skipped = False
        self._handling: list[tuple[str, LogCapture]] = []
        self._logged: dict[str, MetricAccumulator] = {}
        """By event, what its handlers have logged since the latest step."""
        self._for_next_step: Row = {}
        self._holding = False
        self._after_save: Row = {}

    @contextmanager
    def training(self, summary: Summary | None) -> Iterator[None]:
        """Time the steps inside, and gather them in `summary`."""
        self._summary = summary
        self._watch.start()
        try:
            yield
            self.publish()
        finally:
            self._watch.stop()
            self._summary = None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Keep what happens inside out of the training time."""
        self.settle()
        running = self._watch.running
        self._watch.stop()
        try:
            yield
        finally:
            if running:
                self._watch.start()

    def add_time(self, name: str, amount: float) -> None:
        """Add to `time/<name>` in the next step's row."""
        self._times[f"time/{name}"] = self._times.get(f"time/{name}", 0) + amount

    def add(self, entry: Entry) -> None:
        if self._times:
            entry.extra, self._times = self._times | entry.extra, {}
        if self._logged or self._for_next_step:
            entry.extra |= self._for_next_step
            self._logged, self._for_next_step = {}, {}
        self._entries.append(entry)
        self._added += 1
        for update in entry.updates:
            self._skipped |= update.skipped is True

    def due(self, now: float) -> bool:
        """Whether to publish, at this `monotonic` time. All processes give the same answer."""
        if self._skipped or self._failure is not None:
            return True
        if self._added >= _MOST_STEPS:
            return True
        return now - self._published_at >= _MOST_SECONDS and self._group.size == 1

    def refresh(self) -> None:
        """Settle, if this process can alone. On several, the loop settles before any handler."""
        if self._group.size == 1:
            self.settle()

    def settle(self, *, wait: bool = True) -> None:
        """Without `wait`, steps still on the device may be left, so that it does not run dry."""
        everything = wait or self._skipped or self._group.size > 1
        count = len(self._entries) if everything else finished(self._entries)
        entries, self._entries = self._entries[:count], self._entries[count:]
        if not entries:
            return
        self.lost_rows, self._skipped = True, False
        mine = fetch(entries)
        if not self._entries:
            # Work still in flight would otherwise look as if it had taken no time.
            frameworks.synchronize()
        now = self._watch.read()
        everyone = self._group.gather((now - self._counted, mine))
        self._counted = now
        seconds = everyone[0][0] / len(entries)
        for block in blocks(entries, [shares for _, shares in everyone], seconds):
            self._add_rows(block)
            self._add_to_totals(block, seconds)
            self._add_to_summaries(block)
        self.lost_rows = False

    def _add_rows(self, block: Block) -> None:
        for entry, values, numbers, means, readings in zip(
            block.entries, block.values, block.numbers, block.means, block.readings, strict=True
        ):
            if numbers is not values:
                numbers = self._without_predictions(numbers, values)
                for name in filter(means.__contains__, numbers):
                    self._epoch.add(name, means[name])
            row = {"step": entry.step, "epoch": entry.epoch, **numbers, **entry.extra, **readings}
            row |= numbers  # The step's own values win over what was logged before it.
            self._unpublished.append(("step", row))
            values |= readings
            self.latest.update(values)

    def _without_predictions(self, numbers: Row, values: Row) -> Row:
        """In a step of one sample, all predictions look like numbers. The step before tells."""
        if not values["train/samples"] == 1 < self.latest.get("train/samples", 1):
            return numbers
        known = {*scalars(values), *scalars(self.latest), *self._epoch.metrics}
        return {name: number for name, number in numbers.items() if name in known}

    def _add_to_totals(self, block: Block, seconds: float) -> None:
        totals, first = self.totals, block.values[0]
        totals["samples"] += first["train/samples"] * len(block.values)
        totals["seconds"] += seconds * len(block.values)
        for values in () if first["train/skipped"] else block.values:
            loss = values.get("train/loss")
            if isinstance(loss, NUMBER) and math.isfinite(loss):
                totals["loss"] += loss
        for entry in block.entries if first["train/skipped"] else block.entries[:1]:
            for update in entry.updates:
                self._count_streak(update.prefix, bool(update.skipped), entry.step)

    def _add_to_summaries(self, block: Block) -> None:
        for name, column in block.kept.items():
            if self._summary is not None:
                self._summary.tally.add_all(name, column)
            # Only what a checkpoint can hold, so that the epoch's summary survives a resume.
            self._epoch.add_all(name, [m for m in column if is_storable(m)])
        if self._summary is not None:
            self._summary.per_step += map(MetricValues, block.values)
            latest = {name: v for readings in block.readings for name, v in readings.items()}
            self._summary.tally.metrics |= {name: Last(v) for name, v in latest.items()}
        if (last := block.entries[-1]).ends_epoch:
            self.last_epoch, self._epoch = scalars(self._epoch.compute()), MetricAccumulator()
            head = {"step": last.step, "epoch": last.epoch}
            self._unpublished.append(("epoch", head | self.last_epoch))

    @contextmanager
    def holding(self, hold: bool = True) -> Iterator[None]:
        """Keep the latest step's rows unpublished, since handlers may add to them."""
        before, self._holding = self._holding, hold
        try:
            yield
        finally:
            self._holding = before

    @contextmanager
    def handling(self, event: str) -> Iterator[None]:
        """Around the handlers of an event, to put what they log into a row."""
        if event not in BUILT_IN and has_listeners():
            # A user's own event belongs to the step or the handler that emits it.
            yield
            return
        event = "step" if event == "epoch" else event
        with LogCapture() as capture, self.holding(self._holding or event == "step"):
            self._handling.append((event, capture))
            try:
                yield
                self.record_logged()
            finally:
                self._handling.pop()

    def record_logged(self) -> None:
        """Put what the running handlers have logged so far into its rows."""
        for event, capture in self._handling:
            if not capture.logged:
                continue
            self.refresh()
            row = self.open_row("step") if event == "step" else None
            if event == "epoch_start":
                row = self._for_next_step
            tally = (
                MetricAccumulator()
                if row is None
                else self._logged.setdefault(event, MetricAccumulator())
            )
            for name, metric in capture.release():
                tally.add(full_name(name, metric), fetched(metric))
            capture.logged.clear()
            self.add_to(row, values := tally.compute(), after_save=event in ("step", "checkpoint"))
            if event == "step" and self._summary is not None:
                self._summary.per_step[-1].update(values)

    def open_row(self, kind: str) -> Row | None:
        """The last row of a kind, unless it has been published."""
        return next((row for each, row in reversed(self._unpublished) if each == kind), None)

    def add_to(self, row: Row | None, values: Row, *, after_save: bool) -> None:
        """Add logged values to a row. With none that is still open, they get one of their own."""
        self.latest.update(values)
        open_rows = [self._for_next_step, *(each for _, each in self._unpublished)]
        if row is not None and any(row is each for each in reversed(open_rows)):
            row |= scalars(values)
        elif numbers := scalars(values):
            own = self._head() | numbers | (self._after_save if after_save else {})
            self._unpublished.append(("logged", own))

    def _head(self) -> Row:
        return {"step": self._progress.step, "epoch": self._progress.epoch}

    def _count_streak(self, prefix: str, skipped: bool, step: int) -> None:
        streak = self._streaks[prefix] = self._streaks.get(prefix, 0) + 1 if skipped else 0
        if streak >= MOST_SKIPPED_IN_A_ROW:
            whose = f" of {prefix.rstrip('/')!r}" if prefix else ""
            self._failure = StepError(
                f"{streak} updates{whose} in a row were skipped, up to step {step}: gradients "
                "were not finite, memory ran out or the weight was 0. Lower the learning rate, "
                f"or look at the data with run.samples({step})."
            )

    def add_validation(self, values: Row, seconds: float) -> None:
        self.publish()
        self.latest.update(values)
        row = self._head() | scalars(values) | {"time/validation_seconds": seconds}
        self._unpublished.append(("validation", row))

    def before_save(self, number: int | None, *, calls_pending: bool) -> None:
        """Publish all rows but those that pending calls may add to, which the checkpoint holds.

        `number` is the save's, if the run would resume from it.
        """
        with self.holding(calls_pending):
            self.publish()
        if number is not None:
            self._after_save = {AFTER_CHECKPOINT: number}

    @property
    def has_rows(self) -> bool:
        return bool(self._unpublished)

    def publish(self, *, wait: bool = True) -> None:
        self.settle(wait=wait)
        self._published_at, self._added = time.monotonic(), 0
        if count := self._complete_rows():
            self._publish(self._unpublished[:count])
            self._unpublished = self._unpublished[count:]
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def _complete_rows(self) -> int:
        """How many of the unpublished rows come before the first that a handler may add to."""
        rows = self._unpublished
        if not self._holding:
            return len(rows)
        return sum(row["step"] < rows[-1][1]["step"] for _, row in rows)

    def state_dict(self) -> dict[str, Any]:
        unfinished = {
            "rows": [[kind, dict(row)] for kind, row in self._unpublished],
            "logged": {event: tally.stored() for event, tally in self._logged.items()},
            "for_next_step": dict(self._for_next_step),
        }
        return {
            "latest": dict(scalars(self.latest)),
            "last_epoch": dict(self.last_epoch),
            "totals": dict(self.totals),
            "epoch": self._epoch.stored(),
            "skipped_in_a_row": self._streaks,
            **{name: value for name, value in unfinished.items() if value},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest = MetricValues(state["latest"])
        self.last_epoch = MetricValues(state["last_epoch"])
        self.totals = MetricValues(state["totals"])
        self._epoch = MetricAccumulator.restored(state["epoch"])
        self._streaks = state["skipped_in_a_row"]
        self._unpublished = [(kind, scalars(row)) for kind, row in state.get("rows", ())]
        self._logged = {
            k: MetricAccumulator.restored(v) for k, v in state.get("logged", {}).items()
        }
        self._for_next_step = scalars(state.get("for_next_step", {}))
