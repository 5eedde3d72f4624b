"""Sources over indexed data, where any step can be computed without those before it."""

import contextlib
import functools
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import numpy as np

from treadle import frameworks
from treadle.arguments import whole_number
from treadle.core.fingerprints import READS, Sketch, sketch
from treadle.core.generators import seeded_load
from treadle.core.isolation import isolated
from treadle.data.order import Indices
from treadle.data.samples import Collate, Samples, checked_collate, is_indexed
from treadle.data.source import Drawn, Position, Reading, Source
from treadle.data.workers import PREFETCH, Workers
from treadle.errors import UsageError
from treadle.learner import MicroBatch
from treadle.seeds import Seeds, generators_kept

T = TypeVar("T")


class Plan(Protocol):
    """One epoch, cut into steps. An offset counts the samples used so far."""

    def steps_from(self, offset: int) -> int:
        """How many steps are left."""

    def advance(self, offset: int, steps: int) -> int:
        """The offset after that many steps."""

    def micro_batches(self, offset: int) -> list[Indices]:
        """The next step."""


class Indexed(Source):
    """Loads the steps that a subclass plans."""

    def __init__(self, data: Any, collate: Collate | None, workers: int, *, batched: bool) -> None:
        self._workers = whole_number("workers", workers, least=0)
        self._batched = batched
        self._wrap = functools.partial(Samples, collate=checked_collate(collate), batched=batched)
        self._data_fn = data if callable(data) and not is_indexed(data) else None
        self._latest = None if self._data_fn else (0, self._wrap(data))
        self._given = {"dataset": data, "collate": collate}

    def total_steps(self, epochs: int) -> int:
        """The number of steps in the first `epochs` epochs, as a schedule needs it."""
        reading = Reading(Seeds(0))
        epochs = whole_number("epochs", epochs, least=0)
        return sum(self._plan(epoch, reading).steps_from(0) for epoch in range(epochs))

    def __len__(self) -> int:
        """The number of steps in the first epoch."""
        return self.total_steps(1)

    @abstractmethod
    def _plan(self, epoch: int, reading: Reading) -> Plan:
        """The epoch's steps. Counting them must be cheap."""

    def _data(self, epoch: int, reading: Reading) -> Samples:
        if self._data_fn is not None:
            make, wrap = self._data_fn, self._wrap
            self._latest = for_epoch(self._latest, lambda: wrap(make(epoch)), epoch, reading)
        assert self._latest is not None
        return self._latest[1]

    def _objects(self) -> dict[str, Any]:
        return self._given

    def _fixed_length(self) -> int | None:
        return None if self._data_fn or self._latest is None else len(self._latest[1])

    def _is_plain(self) -> bool:
        return self._data_fn is None and self._latest is not None and self._latest[1].is_plain

    def _sample(self, reading: Reading) -> list[Sketch]:
        def read() -> Iterator[Sketch]:
            samples = self._data(0, reading)
            # Rows of arrays are cheap, so there a sketch covers several.
            count = READS if samples.runs_user_code else READS * READS
            spread = np.linspace(0, len(samples) - 1, count, dtype=np.int64)
            for place, indices in enumerate(spread.reshape(READS, -1)):
                yield _sketch(samples, indices, place)

        return [*read()] if self._is_plain() else isolated(read)

    def _length(self, position: Position, reading: Reading) -> int:
        return len(self._data(latest_epoch(position), reading))

    def _read(self, start: Position, reading: Reading) -> Generator[Drawn]:
        samples = self._data(start.epoch, reading)
        steps = _planned(self._plan(start.epoch, reading), start, reading)
        load = functools.partial(_load, samples, reading.seeds)
        with reading.named():
            if self._workers:
                yield from _prefetched(steps, load, self._workers, self._assemble)
            else:
                for step in steps:
                    yield self._assemble(step, [load(task) for task in step[0]])

    def _assemble(self, step: "_Planned", batches: list[Any]) -> Drawn:
        tasks, indices, after = step
        first = after.micro_batches - len(indices)
        micro_batches = [
            MicroBatch(batch, samples, at - first, at)
            for (_, at), (batch, samples) in zip(tasks, batches, strict=True)
        ]
        return Drawn(micro_batches, indices, after)  # type: ignore[arg-type]

    def _samples(self, start: Position, steps: int, reading: Reading) -> list[list[int]]:
        epoch, offset = start.epoch, start.offset
        while steps >= (left := (plan := self._plan(epoch, reading)).steps_from(offset)):
            steps, epoch, offset = steps - left, epoch + 1, 0
        return [indices.tolist() for indices in plan.micro_batches(plan.advance(offset, steps))]

    def _adopt(self, position: Position, reading: Reading) -> Position:
        position = replace(position, cursor=None)
        if position.offset and not self._plan(position.epoch, reading).steps_from(position.offset):
            return replace(position, epoch=position.epoch + 1, offset=0)
        return position

    def _steps_until(self, start: Position, epoch: int, reading: Reading) -> int | None:
        if self._data_fn is not None or epoch - start.epoch > _MOST_EPOCHS_COUNTED:
            return None
        return sum(
            self._plan(each, reading).steps_from(start.offset if each == start.epoch else 0)
            for each in range(start.epoch, epoch)
        )


_MOST_EPOCHS_COUNTED = 20_000

_Task = tuple[Indices, int]
_Planned = tuple[list[_Task], list[Indices], Position]


def for_epoch(
    held: tuple[int, T] | None, make: Callable[[], T], epoch: int, reading: Reading
) -> tuple[int, T]:
    """`held` if it was made for this epoch and seed, and else what `make` gives, with its key.

    All functions of the epoch are seeded alike, so the data's and the lengths' draw the same.
    """
    key = reading.seeds.derive("data", epoch)
    if held is not None and held[0] == key:
        return held

    def seeded() -> T:
        reading.seeds.apply("data", epoch)
        return make()

    with generators_kept():
        return key, seeded_load(seeded)


def latest_epoch(position: Position) -> int:
    """The epoch of the latest step. The next epoch's data may not exist."""
    return position.epoch if position.offset else max(position.epoch - 1, 0)


def _planned(plan: Plan, start: Position, reading: Reading) -> Iterator[_Planned]:
    offset, before = start.offset, start.micro_batches
    for left in reversed(range(plan.steps_from(offset))):
        indices = plan.micro_batches(offset)
        tasks = [(indices[i], before + i) for i in reading.share(len(indices), before)]
        offset, before = plan.advance(offset, 1), before + len(indices)
        epoch, kept = (start.epoch, offset) if left else (start.epoch + 1, 0)
        yield tasks, indices, Position(epoch, kept, before)


def _load(samples: Samples, seeds: Seeds, task: _Task) -> Any:
    indices, position = task
    if not samples.runs_user_code:
        return samples.load(indices)
    return _seeded(samples, seeds, position, lambda: samples.load(indices))


def _seeded(samples: Samples, seeds: Seeds, position: int, read: Callable[[], T]) -> T:
    def load() -> T:
        seeds.apply("load", position)
        return read()

    try:
        # The thread count changes the bits of a sum, and a worker has one thread.
        with frameworks.one_thread():
            return seeded_load(load, samples.unsearched())
    except StopIteration as error:
        notes = getattr(error, "__notes__", [])
        raise RuntimeError(" ".join(["The dataset raised StopIteration.", *notes])) from error


def _sketch(samples: Samples, indices: Indices, place: int) -> Sketch:
    index, seeds = int(indices[0]), Seeds(0, "sample/")
    if not (samples.runs_user_code or samples.batched):
        with contextlib.suppress(UsageError):  # A column that is a list may not collate.
            return sketch(samples.batch(indices))
    if samples.is_plain:
        return sketch(samples.item(index))
    found = sketch(_seeded(samples, seeds, place, lambda: samples.item(index)))
    # A collate may need more than one sample, or a run that is not made yet.
    with contextlib.suppress(Exception):
        if samples.collates:
            batch = sketch(_load(samples, seeds, (indices, place))[0])
            found |= {f" (collated){path}": leaf for path, leaf in batch.items()}
    return found


def _prefetched(steps: Iterator[_Planned], load: Any, count: int, assemble: Any) -> Iterator[Drawn]:
    """Workers live for one epoch, so that they see what an `epoch_start` handler changed."""
    workers = Workers(count, load)
    waiting: deque[_Planned] = deque()
    sent = received = 0
    try:
        while True:
            while sent - received < count * PREFETCH or len(waiting) < PREFETCH:
                if (step := next(steps, None)) is None:
                    break
                waiting.append(step)
                for task in step[0]:
                    workers.submit(sent % count, task)
                    sent += 1
            if not waiting:
                return
            step = waiting.popleft()
            batches = [workers.result((received + i) % count) for i in range(len(step[0]))]
            received += len(batches)
            yield assemble(step, batches)
    finally:
        workers.close()
