"""Measuring a learner on a data source."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from treadle.core import frameworks
from treadle.core.distributed import Group
from treadle.data.source import Position, ReadContext, Source
from treadle.errors import UsageError
from treadle.learners.protocol import TOKEN_RATE, Learner, Report, is_dropped
from treadle.metrics.accumulator import MetricAccumulator
from treadle.metrics.aggregation import aggregate
from treadle.metrics.metric import fetched, timed
from treadle.metrics.reducers import Sum
from treadle.metrics.throughput import Stopwatch
from treadle.metrics.values import MetricValues

# Values wait on the device for this many steps before they are read and merged.
_STEPS_PER_MERGE = 32


class Interrupted(Exception):
    """A validation was given up, to leave on a signal."""


def evaluate(
    learner: Learner,
    source: Source,
    reading: ReadContext,
    group: Group,
    *,
    name: str,
    fn: Any = None,
    interrupted: Callable[[], bool] = lambda: False,
) -> MetricValues:
    """Every metric over one pass of `source`, merged in data order."""
    tally, watch, samples = MetricAccumulator(), Stopwatch(), 0
    waiting: list[tuple[int, Report]] = []
    reading = replace(reading, name=f"the data set {name!r}")
    watch.start()
    with (
        learner.evaluating(name, fn) as measure,
        closing(source.read(Position(), reading)) as steps,
    ):
        for number, drawn in enumerate(steps, start=1):
            own, fillers = reading.own_and_fillers(drawn)
            for micro_batch in own:
                if is_dropped(micro_batch) and not reading.lockstep:
                    continue
                report = measure(micro_batch, reading.seeds)
                if all(key != "samples" for key, _ in report):
                    report = [*report, ("samples", Sum(micro_batch.samples))]
                waiting.append((micro_batch.position, report))
                samples += micro_batch.samples
            for filler in fillers:
                with aggregate(isolated=True):
                    measure(filler, reading.seeds)
            if number % _STEPS_PER_MERGE == 0:
                _merge(waiting, tally, group)
            if interrupted():
                raise Interrupted
        _merge(waiting, tally, group)
    frameworks.synchronize()
    everyone = group.gather((watch.read(), samples))
    named = MetricAccumulator()
    for key, metric in tally.metrics.items():
        if (with_time := timed(metric, everyone[0][0])) is None:
            named.metrics[f"{name}/{key}"] = metric
        elif not key.endswith(TOKEN_RATE):
            named.metrics[f"time/{name}/{key}"] = with_time
    return named.compute(sum(count for _, count in everyone))


def _merge(waiting: list[tuple[int, Report]], tally: MetricAccumulator, group: Group) -> None:
    mine = [(at, [(key, fetched(metric)) for key, metric in report]) for at, report in waiting]
    waiting.clear()
    everyone = [pair for share in group.gather(mine) for pair in share]
    for _, report in sorted(everyone, key=lambda pair: pair[0]):
        for key, metric in report:
            tally.add(key, metric)


def check_set_name(name: Any) -> str:
    if not isinstance(name, str) or not name or "/" in name:
        raise UsageError(f"A data set's name must be a string with no '/', not {name!r}.")
    return name
