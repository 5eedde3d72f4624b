"""Merging metrics by name."""

from collections.abc import Iterator, Mapping
from typing import Any

from treadle.core import frameworks
from treadle.errors import UsageError
from treadle.metrics.media import Media, is_media
from treadle.metrics.metric import Metric, merged
from treadle.metrics.reducers import Mean, Unreduced, rebuilt
from treadle.metrics.values import NUMBER, MetricValues, entries, is_scalar, plain

NamedMetrics = dict[str, Metric]
Columns = dict[str, list[Metric]]
"""For each name, its metric at each of some steps."""


def as_metrics(name: Any, value: Any) -> Iterator[tuple[str, Metric]]:
    """The metrics that a reported value stands for.

    A number is a mean, a dict of numbers is one mean each, images and texts are `Media`, and
    anything else is `Unreduced`.
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f"A metric's name must be a string such as 'accuracy', not {name!r}.")
    if isinstance(value, Metric):
        yield name, value._reported()
    elif is_scalar(value):
        yield name, Mean(value)
    elif is_media(value):
        yield name, Media.of(name, value)
    elif framework := _framework_of_metric(value):
        yield from framework.take_metrics(name, value)
    elif isinstance(value, Mapping) and _holds_metrics(value):
        for key, item in value.items():
            yield from as_metrics(f"{name}/{key}", item)
    elif value is not None:
        yield name, Unreduced(value)


def _holds_metrics(value: Mapping[Any, Any]) -> bool:
    """Whether a dict has a reducer, an image or a text in it, or nothing but numbers."""
    leaves = [leaf for _, leaf in entries("", value)]
    if any(
        isinstance(leaf, Metric) or is_media(leaf) or _framework_of_metric(leaf) for leaf in leaves
    ):
        return True
    return all(leaf is None or is_scalar(leaf) for leaf in leaves)


def _framework_of_metric(value: Any) -> frameworks.Framework | None:
    """The framework whose own metric object this is, such as one of TorchMetrics."""
    return next((each for each in frameworks.loaded() if each.is_metric(value)), None)


class MetricAccumulator:
    """The merge, by name, of the metrics added so far. They must be on the host."""

    def __init__(self, metrics: NamedMetrics | None = None) -> None:
        self.metrics = metrics or {}

    def add(self, name: str, metric: Metric) -> None:
        held = self.metrics.get(name)
        self.metrics[name] = metric._unshared() if held is None else merged_as(name, held, metric)

    def add_all(self, name: str, column: list[Metric]) -> None:
        """As `add` for each in turn."""
        whole = [self.metrics[name], *column] if name in self.metrics else column
        alike = len(whole) > 1 and len(set(map(type, whole))) == 1
        if alike and (result := whole[0]._merged_at_once(whole)) is not None:
            self.metrics[name] = result
        else:
            for metric in column:
                self.add(name, metric)

    def stored(self) -> dict[str, list[Any]]:
        """The built-in scalar metrics, as plain values."""
        pairs = ((name, metric._stored()) for name, metric in self.metrics.items())
        return {name: stored for name, stored in pairs if stored is not None}

    @classmethod
    def restored(cls, stored: Mapping[str, list[Any]]) -> "MetricAccumulator":
        return cls({name: rebuilt(each) for name, each in stored.items()})

    def compute(self, samples: int = 0) -> MetricValues:
        """The values, which are over so many `samples`, if that is known."""
        values = {name: plain(metric.compute()) for name, metric in self.metrics.items()}
        return results(self.metrics, values, samples)


def results(metrics: NamedMetrics, computed: Mapping[str, Any], samples: int = 0) -> MetricValues:
    """What the `metrics` have `computed`, with each number in it under a name of its own.

    An array of one number is that number, unless it may be a prediction for the `samples`.
    """
    values = MetricValues(computed)
    for name, value in computed.items():
        if isinstance(value, NUMBER):
            continue
        for full, number in metrics[name]._numbers(name, value, samples).items():
            if full != name and full in values:
                raise UsageError(
                    f"Two metrics are called {full!r}, and one is an entry of {name!r}. "
                    "Give one of them another name."
                )
            values[full] = number
    return values


def merged_as(name: str, first: Metric, second: Metric) -> Metric:
    try:
        return merged(first, second)
    except UsageError as error:
        raise UsageError(f"Metric {name!r}: {error}") from None
