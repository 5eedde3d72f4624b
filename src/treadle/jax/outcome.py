"""What the host reads of a step, which it does only when someone looks."""

from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from typing import Any

import jax

from treadle.errors import UsageError
from treadle.jax.adapter import to_host
from treadle.jax.reports import Packed
from treadle.jax.state import Memory
from treadle.jax.update import Found, Verdict
from treadle.learners.protocol import Report, Update
from treadle.metrics.metric import Metric
from treadle.metrics.reducers import Last, Mean


def deferred(
    memory: Memory, number: int, found: Found, packs: Sequence[tuple[Packed, Sequence[Any]]]
) -> Update:
    """A step's update, which is read from the device when a part of it is first looked at.

    Even which metrics there are depends on the device's verdict. `packs` has each micro-batch's
    report, with what went round the compiled function.
    """
    arrays = [*found.arrays, *(array for packed, _ in packs for array in packed.arrays)]
    if memory.placement.accelerated:
        for array in arrays:
            array.copy_to_host_async()

    def read() -> Update:
        try:
            given = iter([to_host(array) for array in arrays])
        except jax.errors.JaxRuntimeError as error:
            error.add_note(f"The device failed in step {number}, which the host had passed.")
            raise
        own = [next(given) for _ in found.arrays]
        reports = [
            packed.report([next(given) for _ in packed.arrays], passing)
            for packed, passing in packs
        ]
        return _described(memory, number, found.names, own, reports)

    first: Any = arrays[0]
    later = _Later(read, first.is_ready)
    update = later.stand_in = Update(_Reports(later), _Metrics(later), later)
    for place, (packed, _) in enumerate(packs):
        packed.pattern.announce(update.reports, place)
    return update


def _described(
    memory: Memory, number: int, names: Sequence[str], found: Sequence[Any], reports: list[Report]
) -> Update:
    """A step's update, from the names and the arrays of its `Found`."""
    numbers = dict(zip(names, found[0].tolist(), strict=True))
    verdict, norm = numbers["verdict"], numbers["grad_norm"]
    skipped = verdict != Verdict.SOUND
    if skipped and verdict == Verdict.BAD_WEIGHT:
        raise UsageError(
            "The loss's weight must be a count, 0 or more, and was negative or not finite in "
            f"step {number}."
        )
    metrics: dict[str, Metric] = {"lr": Last(numbers["lr"])} if "lr" in numbers else {}
    if not (skipped and verdict == Verdict.WEIGHTLESS):
        metrics["grad_norm"] = Mean(norm, 1)
    if not skipped and "clipped" in numbers:
        metrics["clipped"] = Mean(numbers["clipped"], 1)
    if len(found) > 1:
        metrics |= memory.diagnosed(found[1])
    return Update(reports, metrics, skipped)


class _Later:
    """True if the update was skipped. Once it is read, `stand_in` gets the plain values."""

    __slots__ = ("_read", "_update", "is_ready", "stand_in")
    stand_in: Update

    def __init__(self, read: Callable[[], Update], is_ready: Callable[[], bool]) -> None:
        self._read, self.is_ready = read, is_ready
        self._update: Update | None = None

    def update(self) -> Update:
        if self._update is None:
            read, self._update = self._read(), self.stand_in
            self._update.reports, self._update.metrics = read.reports, read.metrics
            self._update.skipped = read.skipped
        return self._update

    def __bool__(self) -> bool:
        return bool(self.update().skipped)


class _Reports(Sequence[Report]):
    def __init__(self, later: _Later) -> None:
        self._later = later

    def __getitem__(self, place: Any) -> Any:
        return self._later.update().reports[place]

    def __iter__(self) -> Iterator[Report]:
        return iter(self._later.update().reports)

    def __len__(self) -> int:
        return len(self._later.update().reports)


class _Metrics(Mapping[str, Metric]):
    def __init__(self, later: _Later) -> None:
        self._later = later

    def __getitem__(self, name: str) -> Metric:
        return self._later.update().metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._later.update().metrics)

    def __len__(self) -> int:
        return len(self._later.update().metrics)

    def values(self) -> ValuesView[Metric]:
        return self._later.update().metrics.values()
