"""Steps that the host has dispatched and the device may not have finished."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from typing import Any

import jax

from treadle.learners.protocol import Report, Update
from treadle.metrics.metric import Metric

# Enough to keep the device busy. With more, a signal would wait for them all.
_STEPS_AHEAD = 2

# Falling asleep and waking costs the host a good part of a short step. So it waits for several of
# those at once: at most this many, for as long as its waits come within this time.
_MOST_AT_ONCE = 16
_MOST_SECONDS = 0.02


class _InFlight(threading.local):
    def __init__(self) -> None:
        self.results: deque[jax.Array] = deque()
        """One of each recent step. JAX can wait for an array, and not for a device."""
        self.at_once = 1
        self.waited_at = time.monotonic()


_in_flight = _InFlight()


def dispatched(result: jax.Array, read: Callable[[], Update]) -> Update:
    """A step's update, for which `read` is called when a part of it is first looked at.

    If the host is too far ahead of the device, this waits for earlier steps.
    """
    flight = _in_flight
    flight.results.append(result)
    if len(flight.results) >= _STEPS_AHEAD + flight.at_once:
        synchronize(_STEPS_AHEAD)
        before, flight.waited_at = flight.waited_at, time.monotonic()
        # It grows by degrees, since a long step that had already finished looks short.
        is_short = flight.waited_at - before < _MOST_SECONDS
        flight.at_once = min(2 * flight.at_once, _MOST_AT_ONCE) if is_short else 1
    return _PendingUpdate(read, result.is_ready).stand_in  # type: ignore[attr-defined]


def synchronize(leaving: int = 0) -> None:
    """Wait for this thread's steps, but for the latest few."""
    results = _in_flight.results
    # The latest first, so that the thread sleeps only once.
    for result in reversed([results.popleft() for _ in range(len(results) - leaving)]):
        try:
            result.block_until_ready()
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
