"""Merging metrics by name."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.errors import UsageError
from treadle.metrics.collecting import Collect
from treadle.metrics.metric import Metric, merged
from treadle.metrics.reducers import Mean
from treadle.metrics.values import Values, is_scalar, plain

Metrics = dict[str, Metric]
Columns = dict[str, list[Metric]]
"""For each name, its metric at each of some steps."""


def as_metrics(name: Any, value: Any) -> Iterator[tuple[str, Metric]]:
    """The metrics that a reported value stands for.

    A number is a mean, a dict of numbers is one mean each, and anything else is collected.
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f"A metric's name must be a string such as 'accuracy', not {name!r}.")
    if isinstance(value, Metric):
        yield name, value._reported()
    elif is_scalar(value):
        yield name, Mean(value)
    elif _from_torchmetrics(value):
        yield from importlib.import_module("treadle.torch.torchmetrics").take(name, value)
    elif isinstance(value, Mapping) and all(
        isinstance(item, Metric) or is_scalar(item) or _from_torchmetrics(item)
        for item in value.values()
    ):
        for key, item in value.items():
            yield from as_metrics(f"{name}/{key}", item)
    elif value is not None:
        yield name, Collect(value)


def _from_torchmetrics(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, (library.Metric, library.MetricCollection))


class Tally:
    """The merge, by name, of the metrics added so far. They must be on the host."""

    def __init__(self) -> None:
        self.metrics: Metrics = {}

    def add(self, name: str, metric: Metric) -> None:
        held = self.metrics.get(name)
        self.metrics[name] = metric._private() if held is None else merged_as(name, held, metric)

    def add_all(self, name: str, column: list[Metric]) -> None:
        """As `add` for each in turn."""
        whole = [self.metrics[name], *column] if name in self.metrics else column
        alike = len(whole) > 1 and len(set(map(type, whole))) == 1
        if alike and (result := whole[0]._merged_at_once(whole)) is not None:
            self.metrics[name] = result
        else:
            for metric in column:
                self.add(name, metric)

    def compute(self) -> Values:
        return Values({name: plain(metric.compute()) for name, metric in self.metrics.items()})


def merged_as(name: str, first: Metric, second: Metric) -> Metric:
    try:
        return merged(first, second)
    except UsageError as error:
        raise UsageError(f"Metric {name!r}: {error}") from None
