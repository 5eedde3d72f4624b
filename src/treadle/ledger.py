"""Turning steps' metrics into rows, summaries and totals, without waiting at every step."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from treadle import frameworks
from treadle.diagnostics.readings import Readings
from treadle.errors import StepError, UsageError
from treadle.group import Group
from treadle.learner import Report, Update
from treadle.metrics.metric import Metric
from treadle.metrics.reducers import Last, Sum, rebuilt
from treadle.metrics.tally import Tally
from treadle.metrics.throughput import Rate, Stopwatch
from treadle.metrics.values import Values, scalars

MOST_SKIPPED_IN_A_ROW = 25

# Values wait on the device for this many steps or, on one process, this long.
_MOST_STEPS = 128
_MOST_SECONDS = 0.25

_RESERVED = ("train/samples", "train/skipped")

Row = dict[str, Any]


@dataclass(slots=True)
class Entry:
    """A step whose values may still be on the device. `logged` came from outside the loss."""

    step: int
    epoch: int
    ends_epoch: bool
    samples: int
    updates: Sequence[Update]
    logged: Report
    times: Row = field(default_factory=dict)


@dataclass
class Summary:
    """The metrics of one `Train` workload."""

    tally: Tally = field(default_factory=Tally)
    per_step: list[Row] = field(default_factory=list)


class Ledger:
    """Entries are settled, which reads their values, and then published, as rows."""

    def __init__(self, group: Group, publish: Callable[[list[tuple[str, Row]]], None]) -> None:
        self.latest = Values()
        self.last_epoch = Values()
        self.totals: dict[str, float] = Values(loss=0.0, samples=0, seconds=0.0)
        self.lost_rows = False
        """Whether a metric raised an error, so that some steps have no row."""
        self._group = group
        self._publish = publish
        self._entries: list[Entry] = []
        self._unpublished: list[tuple[str, Row]] = []
        self._published_at = time.perf_counter()
        self._summary: Summary | None = None
        self._epoch = Tally()
        self._streaks: dict[str, int] = {}
        self._failure: StepError | None = None
        self._watch = Stopwatch()
        self._counted = 0.0
        self._times: Row = {}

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
        entry.times, self._times = self._times, {}
        self._entries.append(entry)

    def due(self) -> bool:
        """Whether it is time to publish. All processes give the same answer."""
        if len(self._entries) + len(self._unpublished) >= _MOST_STEPS:
            return True
        if self._entries and any(u.skipped is True for u in self._entries[-1].updates):
            return True
        waited = time.perf_counter() - self._published_at
        return self._failure is not None or (self._group.size == 1 and waited >= _MOST_SECONDS)

    def refresh(self) -> None:
        """Settle, if this process can alone. On several, the loop settles before any handler."""
        if self._group.size == 1:
            self.settle()

    def settle(self) -> None:
        if not self._entries:
            return
        entries, self._entries = self._entries, []
        self.lost_rows = True
        mine = [(e.samples, [_fetched(u.reports) for u in e.updates]) for e in entries]
        # Work still in flight would otherwise look as if it had taken no time.
        frameworks.synchronize()
        now = self._watch.read()
        everyone = self._group.gather((now - self._counted, mine))
        self._counted = now
        seconds = everyone[0][0] / len(entries)
        for place, entry in enumerate(entries):
            self._settle(entry, [shares[place] for _, shares in everyone], seconds)
        self.lost_rows = False

    def _settle(self, entry: Entry, shares: list[tuple[int, list[Report]]], seconds: float) -> None:
        # `kept` leaves out skipped updates, which stay out of every mean.
        shown, kept = Tally(), Tally()
        skips = [bool(update.skipped) for update in entry.updates]
        for place, (update, skipped) in enumerate(zip(entry.updates, skips, strict=True)):
            report = [pair for _, reports in shares for pair in reports[place]]
            _extend(report, (p for p in update.metrics.items() if not isinstance(p[1], Readings)))
            if update.prefix:
                report.append(("skipped", Sum(int(skipped))))
            for name, metric in report:
                full = _full_name(update.prefix + name, metric)
                shown.add(full, metric)
                if any(skips) and (not skipped or name == "skipped"):
                    kept.add(full, metric)
            self._count_streak(update.prefix, skipped, entry.step)
        for name, metric in _extend([], entry.logged, _short_names(shown)):
            shown.add(_full_name(name, metric), metric)
        samples = sum(count for count, _ in shares)
        own = _own_metrics(shown, samples, any(skips), seconds)
        shown.metrics = {n: m._timed(seconds) or m for n, m in shown.metrics.items()} | own
        timed = {name: m for name, m in shown.metrics.items() if name.startswith("time/")}
        kept.metrics = kept.metrics | timed | own if any(skips) else shown.metrics
        values = shown.compute()
        self._add_to_totals(kept.compute() if any(skips) else values, seconds)
        self._unpublished.append(("step", {"step": entry.step, "epoch": entry.epoch}))
        if self._summary is not None:
            self._summary.per_step.append(Values())
        self._record(values, kept)
        self._unpublished[-1][1].update(entry.times)
        for update, skipped in zip(entry.updates, skips, strict=True):
            if not skipped:
                self._record_diagnostics(update)
        if entry.ends_epoch:
            self.last_epoch, self._epoch = scalars(self._epoch.compute()), Tally()
            head = {"step": entry.step, "epoch": entry.epoch}
            self._unpublished.append(("epoch", head | self.last_epoch))

    def _record(self, values: Row, kept: Tally) -> None:
        """Add to the latest step's row, and to all that is merged from it."""
        self.latest.update(values)
        rows = (row for kind, row in reversed(self._unpublished) if kind == "step")
        next(rows, {}).update(scalars(values))
        for name, metric in kept.metrics.items():
            if self._summary is not None:
                self._summary.tally.add(name, metric)
            if metric._stored() is not None:
                self._epoch.add(name, metric)
        if self._summary is not None:
            self._summary.per_step[-1].update(values)

    def _record_diagnostics(self, update: Update) -> None:
        """There are hundreds, so they pass by the tallies. A workload's reply has the latest."""
        for key, readings in update.metrics.items():
            if isinstance(readings, Readings):
                values = {f"{key}/{update.prefix}{n}": v for n, v in readings.compute().items()}
                self._record(values, Tally())
                if self._summary is not None:
                    self._summary.tally.metrics |= {name: Last(v) for name, v in values.items()}

    def annotate(self, logged: Report) -> None:
        """Add what a handler logged to the row of the step that it was called for."""
        self.refresh()
        tally = Tally()
        for name, metric in logged:
            tally.add(_full_name(name, metric), metric._fetched())
        self._record(tally.compute(), Tally())

    def _add_to_totals(self, values: Row, seconds: float) -> None:
        loss = values.get("train/loss")
        if isinstance(loss, int | float) and math.isfinite(loss):
            self.totals["loss"] += loss
        self.totals["samples"] += values["train/samples"]
        self.totals["seconds"] += seconds

    def _count_streak(self, prefix: str, skipped: bool, step: int) -> None:
        streak = self._streaks[prefix] = self._streaks.get(prefix, 0) + 1 if skipped else 0
        if streak >= MOST_SKIPPED_IN_A_ROW:
            whose = f" of {prefix.rstrip('/')!r}" if prefix else ""
            self._failure = StepError(
                f"{streak} updates{whose} in a row were skipped, up to step {step}: gradients "
                "were not finite, memory ran out or the weight was 0. Lower the learning rate, "
                f"or look at the data with run.samples({step})."
            )

    def add_validation(self, step: int, epoch: int, values: Row, seconds: float) -> None:
        self.settle()
        self.latest.update(values)
        row = {"step": step, "epoch": epoch, **scalars(values), "time/validation_seconds": seconds}
        self._unpublished.append(("validation", row))
        self.publish()

    def publish(self) -> None:
        self.settle()
        self._published_at = time.perf_counter()
        if self._unpublished:
            self._publish(self._unpublished)
            self._unpublished = []
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def state_dict(self) -> dict[str, Any]:
        return {
            "latest": dict(scalars(self.latest)),
            "last_epoch": dict(self.last_epoch),
            "totals": dict(self.totals),
            "epoch": {name: metric._stored() for name, metric in self._epoch.metrics.items()},
            "skipped_in_a_row": self._streaks,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest = Values(state["latest"])
        self.last_epoch = Values(state["last_epoch"])
        self.totals = Values(state["totals"])
        self._epoch.metrics = {name: rebuilt(stored) for name, stored in state["epoch"].items()}
        self._streaks = state["skipped_in_a_row"]


def _fetched(reports: Iterable[Report]) -> Report:
    return [(name, metric._fetched()) for report in reports for name, metric in report]


def _extend(
    report: Report, more: Iterable[tuple[str, Metric]], taken: Iterable[str] = ()
) -> Report:
    """Add the metrics whose names the loss function has not used."""
    used = {name for name, _ in report}.union(taken)
    report += [(name, metric._fetched()) for name, metric in more if name not in used]
    return report


def _short_names(tally: Tally) -> Iterator[str]:
    return (name.partition("/")[2] for name in tally.metrics)


def _full_name(name: str, metric: Metric) -> str:
    return f"train/{name}" if metric._timed(0.0) is None else f"time/{name}"


def _own_metrics(reported: Tally, samples: int, skipped: bool, seconds: float) -> dict[str, Metric]:
    for name in _RESERVED:
        if name in reported.metrics:
            raise UsageError(f"Every step reports {name!r} itself. Give your metric another name.")
    return {
        "train/samples": Sum(samples),
        "train/skipped": Sum(int(skipped)),
        "time/steps_per_second": Rate._of(1, seconds),
        "time/samples_per_second": Rate._of(samples, seconds),
    }
