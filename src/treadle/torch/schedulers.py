"""Stepping a learner's schedulers, and bringing them back."""

import functools
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from treadle.errors import UsageError, warn
from treadle.schedules import Schedule
from treadle.torch.optimizers import as_setting
from treadle.validation import check_watched, watched_value

_NOT_SETTINGS = ("_last_lr", "_step_count", "_get_lr_called_within_step", "_is_initial", "base_lrs")
_PLATEAU_COUNTERS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class Schedulers:
    def __init__(self, given: Any, optimizers: Sequence[Optimizer]) -> None:
        listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
        self._all = [
            each if isinstance(each, Schedule) else Schedule(each, "step") for each in listed
        ]
        self._optimizers = optimizers
        self._moves = {"step": 0, "epoch": 0}
        for schedule in self._all:
            _check(schedule, optimizers)

    def __len__(self) -> int:
        return len(self._all)

    def check_names(self, validation_sets: Sequence[str]) -> None:
        for schedule in self._all:
            if schedule.metric is not None:
                check_watched(schedule.metric, validation_sets, "on_metric")

    def after_step(self, *, ends_epoch: bool) -> None:
        self._move("step")
        if ends_epoch:
            self._move("epoch")

    def _move(self, when: str) -> None:
        self._moves[when] += 1
        for schedule in self._all:
            if schedule.when == when:
                # After a skipped first step, PyTorch would warn of a wrong order of calls.
                for optimizer in self._optimizers:
                    optimizer._opt_called = True  # type: ignore[attr-defined]
                _cover_new_groups(schedule.scheduler)
                schedule.scheduler.step()

    def validated(self, metrics: Mapping[str, Any], names: Sequence[str]) -> None:
        for schedule in self._all:
            if schedule.metric is not None:
                value = watched_value(schedule.metric, metrics, names, "on_metric")
                if value is not None:
                    schedule.scheduler.step(value)

    def settings(self) -> dict[str, Any]:
        kinds = [
            f"{type(each.scheduler).__name__} per {each.metric or each.when}" for each in self._all
        ]
        settings: dict[str, Any] = {"scheduler": kinds}
        for place, schedule in enumerate(self._all):
            name = f"scheduler {place}" if place else "scheduler"
            settings.update(_flattened(name, schedule.scheduler.state_dict()))
        return settings

    def state(self) -> dict[str, Any]:
        return {
            "schedulers": [each.scheduler.state_dict() for each in self._all],
            "moves": self._moves,
            "last_functions": [_last_functions(each.scheduler) for each in self._all],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._moves = state["moves"]
        for place, schedule in enumerate(self._all):
            _cover_new_groups(schedule.scheduler)
            if _last_functions(schedule.scheduler) != state["last_functions"][place]:
                warn(
                    "scheduler-function",
                    "A handler gave the scheduler a function for a new parameter group. Functions "
                    "are not stored, so that group now follows the last one in lr_lambda.",
                )
            schedule.scheduler.load_state_dict(state["schedulers"][place])
            _follow_new_functions(schedule.scheduler)

    def replay(self, state: Mapping[str, Any], *, same_kinds: bool) -> None:
        """Bring fresh schedulers, with their own settings, to where the stored ones stood."""
        moves = state["moves"]
        self._moves = {"step": 0, "epoch": 0}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for when in {schedule.when for schedule in self._all} & moves.keys():
                for _ in range(moves[when]):
                    self._move(when)
        self._moves = moves
        for schedule, stored in zip(self._all, state["schedulers"], strict=False):
            if same_kinds and isinstance(schedule.scheduler, ReduceLROnPlateau):
                counters = {key: stored[key] for key in _PLATEAU_COUNTERS}
                if stored["mode"] == schedule.scheduler.mode:
                    vars(schedule.scheduler).update(counters)


def _check(schedule: Schedule, optimizers: Sequence[Optimizer]) -> None:
    scheduler = schedule.scheduler
    name = type(scheduler).__name__
    methods = ("step", "state_dict", "load_state_dict")
    if isinstance(scheduler, type) or not all(hasattr(scheduler, method) for method in methods):
        raise UsageError(
            f"A {name} is not a scheduler. Pass one of torch.optim.lr_scheduler, such as "
            "LambdaLR(optimizer, fn)."
        )
    if getattr(scheduler, "optimizer", optimizers[0]) not in optimizers:
        raise UsageError(f"The {name} belongs to another optimizer. Make it from the learner's.")
    plateau = isinstance(scheduler, ReduceLROnPlateau)
    if plateau and schedule.metric is None:
        raise UsageError(
            f"{name} needs a metric. Write treadle.on_metric(scheduler, 'valid/loss')."
        )
    if schedule.metric and not plateau and type(scheduler).__module__.startswith("torch."):
        raise UsageError(f"{name} takes no metric. Pass it as it is, or in treadle.per_epoch(...).")


def _flattened(name: str, state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if key == "_schedulers":
            for place, inner in enumerate(value):
                yield from _flattened(f"{name} part {place}", inner)
        elif key not in _NOT_SETTINGS:
            yield f"{name}'s {key.lstrip('_')}", as_setting(value)


def _nested(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _nested(inner)


def _cover_new_groups(scheduler: Any) -> None:
    """Let a group that was added later follow the schedule too, from the rate that it was given."""
    for each in _nested(scheduler):
        rates = getattr(each, "base_lrs", None)
        if rates is None or not hasattr(each, "optimizer"):
            continue
        groups = each.optimizer.param_groups
        rates.extend(group.setdefault("initial_lr", group["lr"]) for group in groups[len(rates) :])
        if functions := getattr(each, "lr_lambdas", None):
            functions.extend([functions[-1]] * (len(groups) - len(functions)))


def _follow_new_functions(scheduler: Any) -> None:
    """Functions are not stored. If the script's now give another rate, that rate holds at once."""
    if type(scheduler) is not LambdaLR:
        return
    rows = zip(
        scheduler.optimizer.param_groups,
        scheduler.base_lrs,
        scheduler.lr_lambdas,
        scheduler.get_last_lr(),
        strict=False,
    )
    for group, base, fn, stored in rows:
        # An object with a state of its own must not be called an extra time.
        stateless = isinstance(fn, types.FunctionType | functools.partial)
        if stateless and (rate := base * fn(scheduler.last_epoch)) != stored:
            group["lr"] = rate


def _last_functions(scheduler: Any) -> list[int]:
    """For each `lr_lambdas` list, where the last function first stands in it."""
    lists = [each.lr_lambdas for each in _nested(scheduler) if hasattr(each, "lr_lambdas")]
    return [functions.index(functions[-1]) for functions in lists]
