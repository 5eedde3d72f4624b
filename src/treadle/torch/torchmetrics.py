"""TorchMetrics objects as metrics that merge.

Reporting an object takes its state and resets it. States are then joined as TorchMetrics joins
those of several processes, and the value is computed by a copy that never syncs.
"""

import copy
import functools
import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torchmetrics
from torch import nn
from torchmetrics.utilities import data as reductions
from torchmetrics.wrappers import MinMaxMetric, Running

from treadle.errors import UsageError, warn
from treadle.metrics.metric import DeferredMetric, Metric
from treadle.metrics.values import hold, to_host
from treadle.torch import _compat

# States that are joined at once, so that they take the same memory however many there were.
_FOLDS: dict[Any, Any] = {
    reductions.dim_zero_sum: torch.add,
    reductions.dim_zero_max: torch.maximum,
    reductions.dim_zero_min: torch.minimum,
}


def take(name: str, source: Any) -> list[tuple[str, Metric]]:
    """What `source` has been updated with since it was last reported. It is left reset."""
    members = [(name, source)]
    if isinstance(source, torchmetrics.MetricCollection):
        members = [(f"{name}/{key}", each) for key, each in source.items(copy_state=False)]
    taken = [pair for key, member in members for pair in _named(key, member)]
    # A state made in inference mode could not be updated in training.
    with torch.inference_mode(False):
        source.reset()
    return taken


def _named(name: str, source: Any) -> Iterator[tuple[str, Metric]]:
    parts = _parts(source)
    for part in parts:
        keeps_state = getattr(part, "reset_real_features", True) is False
        if keeps_state or isinstance(part, MinMaxMetric | Running):
            raise UsageError(
                f"Metric {name!r}: this {type(part).__name__} remembers earlier batches, so its "
                "states cannot be merged. Report a plain metric, or the number that it computes."
            )
        # Its way of joining states is wrong for more than two, sometimes without an error.
        if type(part).__name__ == "NormalizedRootMeanSquaredError":
            raise UsageError(
                f"Metric {name!r}: TorchMetrics cannot merge a {type(part).__name__}'s states. "
                "Report MeanSquaredError(squared=False), and divide it by the targets' scale."
            )
    if not any(part.update_count for part in parts):
        return
    states = _States.of(source)
    # A name must be known before merging, and only computing shows the keys of a dict.
    returns = str(inspect.signature(type(source).compute).return_annotation).lower()
    value = states.fetched().value if "dict" in returns else None
    if isinstance(value, Mapping):
        yield from ((f"{name}/{key}", TorchMetric(states, key)) for key in value)
    else:
        yield name, TorchMetric(states, None)


class TorchMetric(DeferredMetric):
    """The value of some states, or the entry `key` of it."""

    def __init__(self, states: "_States", key: Any) -> None:
        self._states = states
        self._key = key

    def merge(self, other: Self) -> Self:
        return type(self)(other._states.after(self._states), self._key)

    def compute(self) -> Any:
        value = self._states.fetched().value
        return value[self._key] if self._key is not None and isinstance(value, Mapping) else value

    def fetch(self) -> Self:
        return type(self)(self._states.fetched(), self._key)


@dataclass(eq=False)
class _States:
    """The states of a metric and of those inside it, by (part, name), with an empty copy of it.

    A state that is not folded is a list of (updates, value), or a nested pair of such lists, so
    that a merge costs the same however many came before. Results are remembered, because all the
    keys of a dict ask for the same ones.
    """

    template: Any
    states: dict[tuple[int, str], Any]
    on_host: bool
    _fetched: "_States | None" = None
    _after: "tuple[_States, _States] | None" = None

    @classmethod
    def of(cls, source: Any) -> "_States":
        states: dict[tuple[int, str], Any] = {}
        for place, part in enumerate(_parts(source)):
            for name, live in part.metric_state.items():
                folded = isinstance(live, torch.Tensor) and _reduction(part, name) in _FOLDS
                states[place, name] = hold(live) if folded else [(part.update_count, hold(live))]
        return cls(_empty_copy(source, {}), states, on_host=False)

    def fetched(self) -> "_States":
        if self.on_host:
            return self
        if self._fetched is None:
            # The template is this object's alone, and goes to other processes with it.
            for part in _parts(self.template):
                own = {k: v for k, v in vars(part).items() if isinstance(v, torch.Tensor)}
                vars(part).update(to_host(own) | {_compat.METRIC_DEVICE: torch.device("cpu")})
                defaults, buffers = _compat.metric_defaults(part), dict(_compat.own_buffers(part))
                _compat.replace_tables(part, defaults=to_host(defaults), buffers=to_host(buffers))
            self._fetched = _States(self.template, to_host(self.states), on_host=True)
        return self._fetched

    def after(self, earlier: "_States") -> "_States":
        if self._after is not None and self._after[0] is earlier:
            return self._after[1]
        kinds = [type(each.template).__name__ for each in (earlier, self)]
        if kinds[0] != kinds[1] or earlier.states.keys() != self.states.keys():
            raise UsageError(
                f"A {kinds[0]} cannot be merged with a {kinds[1]}. "
                "Report a name with the same metric every time."
            )
        parts, states = _parts(self.template), {}
        for (place, name), second in self.states.items():
            first, part = earlier.states[place, name], parts[place]
            joined: Any = (first, second)
            if isinstance(second, torch.Tensor):
                fold, start = _FOLDS[_reduction(part, name)], _compat.metric_defaults(part)[name]
                # Both sums began from the state's default, which must count once.
                again = fold is torch.add and start.any()
                joined = fold(first, second - start if again else second)
            states[place, name] = joined
        self._after = earlier, _States(self.template, states, on_host=True)
        return self._after[1]

    @functools.cached_property
    def value(self) -> Any:
        metric = _empty_copy(self.template, {})
        parts = _parts(metric)
        for (place, name), state in self.states.items():
            vars(parts[place])[name] = _joined_state(state, _reduction(parts[place], name))
        try:
            return metric.compute()
        except ValueError as error:
            # One step may hold too few samples, as for R², and that must not end a run.
            text = f"{type(metric).__name__} could not be computed, and is NaN: {error}"
            warn("metric-undefined", text)
            return math.nan


def _parts(metric: nn.Module) -> list[Any]:
    """A metric, and those that it wraps."""
    return [module for module in metric.modules() if isinstance(module, torchmetrics.Metric)]


def _reduction(metric: Any, state: str) -> Any:
    return _compat.metric_reductions(metric)[state]


def _empty_copy(module: Any, copies: dict[int, Any]) -> Any:
    """A copy with no state, that does not sync. It shares any network inside the metric."""
    if module is None or not _parts(module):
        return module
    if id(module) not in copies:
        twin = copies[id(module)] = copy.copy(module)
        inner = {k: _empty_copy(m, copies) for k, m in _compat.own_modules(module).items()}
        _compat.replace_tables(twin, modules=inner)
        if isinstance(module, torchmetrics.Metric):
            vars(twin).update(dict.fromkeys(_compat.metric_defaults(module)))
            vars(twin).update(_compat.UNSYNCED_METRIC, process_group=None, dist_sync_fn=None)
    return copies[id(module)]


def _joined_state(state: Any, reduce: Any) -> Any:
    """One state from all that were kept. It is a copy, since `compute` may change it."""
    if isinstance(state, torch.Tensor):
        return state.clone()
    kept, waiting = [], [state]
    while waiting:
        node = waiting.pop()
        if isinstance(node, tuple):
            waiting.extend(reversed(node))
        else:
            kept.extend(node)
    updates, values = zip(*kept, strict=True)
    if isinstance(values[0], list):
        return hold([item for value in values for item in value])
    if len(values) == 1:
        return hold(values[0])
    if reduce is reductions.dim_zero_cat:
        return reduce(list(values))
    if reduce is reductions.dim_zero_mean:
        return sum(n * value for n, value in zip(updates, values, strict=True)) / sum(updates)
    stacked = torch.stack(values)
    return stacked if reduce is None else reduce(stacked)
