"""Measuring a learner on a data source."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from treadle import frameworks
from treadle.data.source import Position, Reading, Source
from treadle.errors import UsageError, warn
from treadle.group import Group
from treadle.learner import TOKEN_RATE, Learner, Report
from treadle.metrics.aggregation import aggregate
from treadle.metrics.collecting import Collect
from treadle.metrics.reducers import Sum
from treadle.metrics.tally import Tally
from treadle.metrics.throughput import Stopwatch
from treadle.metrics.values import Values, plain

# Values wait on the device for this many steps before they are read and merged.
_STEPS_PER_MERGE = 32


class Interrupted(Exception):
    """A validation was given up, to leave on a signal."""


def evaluate(
    learner: Learner,
    source: Source,
    reading: Reading,
    group: Group,
    *,
    name: str,
    fn: Any = None,
    interrupted: Callable[[], bool] = lambda: False,
) -> Values:
    """Every metric over one pass of `source`, merged in data order."""
    tally, watch = Tally(), Stopwatch()
    waiting: list[tuple[int, Report]] = []
    watch.start()
    with (
        learner.evaluating(name, fn) as measure,
        closing(source._read(Position(), reading)) as steps,
    ):
        for number, drawn in enumerate(steps, start=1):
            own, fillers = reading.dealt(drawn)
            for micro_batch in own:
                report = measure(micro_batch, reading.seeds)
                if all(key != "samples" for key, _ in report):
                    report = [*report, ("samples", Sum(micro_batch.samples))]
                waiting.append((micro_batch.position, report))
            for filler in fillers:
                with aggregate(isolated=True):
                    measure(filler, reading.seeds)
            if number % _STEPS_PER_MERGE == 0:
                _merge(waiting, tally, group)
            if interrupted():
                raise Interrupted
        _merge(waiting, tally, group)
    frameworks.synchronize()
    seconds = group.gather(watch.read())[0]
    values = Values()
    for key, metric in tally.metrics.items():
        if (timed := metric._timed(seconds)) is None:
            values[f"{name}/{key}"] = plain(metric.compute())
        elif not key.endswith(TOKEN_RATE):
            values[f"time/{name}/{key}"] = plain(timed.compute())
    if group.rank == 0:
        _warn_of_boxed_numbers(tally, name)
    return values


def _warn_of_boxed_numbers(tally: Tally, name: str) -> None:
    """Shape (1,) cannot be taken for a mean: it is also that of one sample's prediction."""
    counted = tally.metrics.get("samples")
    samples = plain(counted.compute()) if isinstance(counted, Sum) else 0
    for key, metric in tally.metrics.items():
        kept = metric._values() if isinstance(metric, Collect) else []
        boxed = (getattr(v, "shape", None) == (1,) and "float" in str(v.dtype) for v in kept)
        if 0 < len(kept) < samples and all(boxed):
            warn(
                "boxed-metric",
                f"{name}/{key} has the shape (1,) in every batch, so it is collected as a "
                "prediction and stays out of the history. For its mean, report value[0].",
            )


def _merge(waiting: list[tuple[int, Report]], tally: Tally, group: Group) -> None:
    mine = [(at, [(key, metric._fetched()) for key, metric in report]) for at, report in waiting]
    waiting.clear()
    everyone = [pair for share in group.gather(mine) for pair in share]
    for _, report in sorted(everyone, key=lambda pair: pair[0]):
        for key, metric in report:
            tally.add(key, metric)


def check_set_name(name: Any) -> str:
    if not isinstance(name, str) or not name or "/" in name:
        raise UsageError(f"A data set's name must be a string with no '/', not {name!r}.")
    return name
