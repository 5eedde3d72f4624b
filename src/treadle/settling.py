"""Reading steps' metrics from the device, and merging each step's into its values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.diagnostics.readings import Readings
from treadle.errors import UsageError
from treadle.learner import Report, Update
from treadle.metrics.metric import Metric
from treadle.metrics.reducers import Sum
from treadle.metrics.tally import Metrics, Tally, computed
from treadle.metrics.throughput import Rate
from treadle.metrics.values import Place, read_together

Row = dict[str, Any]
Share = tuple[int, list[Report]]
"""One process's part in a step: its samples, and a report for each update."""

_RESERVED = ("train/samples", "train/skipped")


@dataclass(slots=True)
class Entry:
    """A step whose values may still be on the device. `logged` came from outside the loss."""

    step: int
    epoch: int
    ends_epoch: bool
    samples: int
    updates: Sequence[Update]
    logged: Report
    times: Row


def fetch(entries: Sequence[Entry]) -> list[Share]:
    """This process's share of each step, in host memory."""
    places: list[Place] = []
    for entry in entries:
        for update in entry.updates:
            places.append((update, "skipped"))
            for metric in update.metrics.values():
                places += metric._places()
            for report in update.reports:
                for _, metric in report:
                    places += metric._places()
        for _, metric in entry.logged:
            places += metric._places()
    read_together(places)
    return [
        (
            entry.samples,
            [[(n, m._fetched()) for r in update.reports for n, m in r] for update in entry.updates],
        )
        for entry in entries
    ]


class Merger:
    """Merges steps that took `seconds` each."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._own: dict[tuple[int, bool], tuple[Metrics, Row]] = {}

    def merge(self, entry: Entry, shares: Sequence[Share]) -> tuple[Row, Metrics]:
        """The step's values, and its metrics without skipped updates, which no mean includes."""
        shown, kept = Tally(), Tally()
        skipped = any(update.skipped for update in entry.updates)
        for place, update in enumerate(entry.updates):
            for name, metric in _reported(update, [reports[place] for _, reports in shares]):
                full = full_name(update.prefix + name, metric)
                shown.add(full, metric)
                if skipped and (not update.skipped or name == "skipped"):
                    kept.add(full, metric)
        if entry.logged:
            taken = {name.partition("/")[2] for name in shown.metrics}
            for name, metric in entry.logged:
                if name not in taken:
                    shown.add(full_name(name, metric), metric._fetched())
        metrics = shown.metrics
        for name, metric in metrics.items():
            if name.startswith("time/"):
                metrics[name] = kept.metrics[name] = metric._timed(self._seconds) or metric
            elif name in _RESERVED:
                raise UsageError(
                    f"Every step reports {name!r} itself. Give your metric another name."
                )
        own, own_values = self._own_metrics(sum([samples for samples, _ in shares]), skipped)
        return computed(metrics) | own_values, (kept.metrics if skipped else metrics) | own

    def _own_metrics(self, samples: int, skipped: bool) -> tuple[Metrics, Row]:
        if (found := self._own.get((samples, skipped))) is None:
            metrics: Metrics = {
                "train/samples": Sum(samples),
                "train/skipped": Sum(int(skipped)),
                "time/steps_per_second": Rate._of(1, self._seconds),
                "time/samples_per_second": Rate._of(samples, self._seconds),
            }
            found = self._own[samples, skipped] = metrics, computed(metrics)
        return found


def _reported(update: Update, reports: Sequence[Report]) -> Report:
    """All processes' metrics, and then the update's own, unless the loss has used their names."""
    report = [pair for each in reports for pair in each]
    used = dict(report)
    for name, metric in update.metrics.items():
        if name not in used and not isinstance(metric, Readings):
            report.append((name, metric._fetched()))
    if update.prefix:
        report.append(("skipped", Sum(1 if update.skipped else 0)))
    return report


def diagnostics_of(update: Update) -> Row:
    """There are hundreds, so they pass by the tallies."""
    values: Row = {}
    for key, readings in update.metrics.items():
        if isinstance(readings, Readings):
            values |= {f"{key}/{update.prefix}{n}": v for n, v in readings.compute().items()}
    return values


def full_name(name: str, metric: Metric) -> str:
    return f"train/{name}" if metric._timed(0.0) is None else f"time/{name}"
