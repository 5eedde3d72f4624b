"""Steps that the host has dispatched and the device may not have finished."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from typing import Any

import jax

from treadle.learners.protocol import Report, Update
from treadle.metrics.metric import Metric

# Enough to keep the device busy. With more, a signal would wait for them all.
_MOST_STEPS = 2


class _InFlight(threading.local):
    def __init__(self) -> None:
        self.results: deque[jax.Array] = deque()
        """One of each recent step. JAX can wait for an array, and not for a device."""


_in_flight = _InFlight()


def dispatched(result: jax.Array, read: Callable[[], Update]) -> Update:
    """A step's update, for which `read` is called when a part of it is first looked at.

    If the host is too far ahead of the device, this waits for an earlier step.
    """
    _in_flight.results.append(result)
    synchronize(_MOST_STEPS)
    return _PendingUpdate(read, result.is_ready).stand_in  # type: ignore[attr-defined]


def synchronize(leaving: int = 0) -> None:
    """Wait for this thread's steps, but for the latest few."""
    results = _in_flight.results
    while len(results) > leaving:
        try:
            results.popleft().block_until_ready()
        except jax.errors.JaxRuntimeError:
            continue  # Reading the step's metrics raises this again, and knows which step it was.


class _PendingUpdate:
    """True if the update was skipped. Once it is read, `stand_in` gets the plain values.

    Even which metrics there are depends on the device's verdict.
    """

    __slots__ = ("_read", "is_ready", "stand_in")

    def __init__(self, read: Callable[[], Update], is_ready: Callable[[], bool]) -> None:
        self._read: Callable[[], Update] | None = read
        self.is_ready = is_ready
        self.stand_in = Update(_PendingReports(self), _PendingMetrics(self), self)

    def update(self) -> Update:
        update = self.stand_in
        if self._read is not None:
            read, self._read = self._read(), None
            update.reports, update.metrics = read.reports, read.metrics
            update.skipped = read.skipped
        return update

    def __bool__(self) -> bool:
        return bool(self.update().skipped)


class _PendingReports(Sequence[Report]):
    def __init__(self, pending: _PendingUpdate) -> None:
        self._update = pending.update

    def __getitem__(self, place: Any) -> Any:
        return self._update().reports[place]

    def __iter__(self) -> Iterator[Report]:
        return iter(self._update().reports)

    def __len__(self) -> int:
        return len(self._update().reports)


class _PendingMetrics(Mapping[str, Metric]):
    def __init__(self, pending: _PendingUpdate) -> None:
        self._update = pending.update

    def __getitem__(self, name: str) -> Metric:
        return self._update().metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._update().metrics)

    def __len__(self) -> int:
        return len(self._update().metrics)

    def values(self) -> ValuesView[Metric]:
        return self._update().metrics.values()
