"""What the loop asks of a data source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from treadle.core import frameworks
from treadle.core.distributed import share_of
from treadle.core.fingerprints import Sketch
from treadle.core.seeds import Seeds
from treadle.errors import UsageError
from treadle.learners.protocol import MicroBatch

T = TypeVar("T")


class EmptyEpoch(UsageError):
    """A source gave no sample at all."""


@dataclass(frozen=True, slots=True)
class Position:
    """Where a run stands in its data. It does not depend on which process loaded what.

    `offset` counts the samples used in this epoch, and `micro_batches` those of the whole run.
    `cursor` is whatever else a source needs to go on from here.
    """

    epoch: int = 0
    offset: int = 0
    micro_batches: int = 0
    cursor: Any = None


@dataclass(frozen=True)
class Reading:
    """Who reads a source, and what for. `split` is a step's default number of micro-batches."""

    seeds: Seeds
    training: bool = True
    rank: int = 0
    processes: int = 1
    split: int = 1
    note: Callable[[str], None] = lambda text: None
    lockstep: bool = False
    """Whether every process must make as many passes as the others."""
    check_storable: Callable[[Any, str], None] | None = None
    """Refuses a state that no checkpoint could hold. None where nothing will be saved."""
    may_change: bool = False
    """Whether the training data may be other than it was when the run was saved."""
    name: str = "the training data"
    is_steered: Callable[[], bool] = lambda: False
    """Whether the script acts while the run is under way, and so may change its data."""
    steps_done: Callable[[], int] = lambda: 0

    @contextmanager
    def named(self) -> Iterator[None]:
        """An error inside the block says which data was being loaded."""
        try:
            yield
        except Exception as error:
            note = f"It was raised in loading {self.name}."
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
            raise

    def share(self, count: int, before: int) -> range:
        """Which of a step's `count` micro-batches to load, with `before` done so far.

        In lockstep, a process that has none of its own loads the first as a filler.
        """
        return self.own(count, before) or range(1 if self.lockstep else 0)

    def own(self, count: int, before: int) -> range:
        if self.training:
            return share_of(count, self.rank, self.processes)
        return range((self.rank - before) % self.processes, count, self.processes)

    def dealt(self, drawn: "Drawn") -> tuple[Sequence[MicroBatch], Sequence[MicroBatch]]:
        """This process's own micro-batches, and the fillers that keep it in step with the rest."""
        if not self.lockstep:
            return drawn.micro_batches, ()
        count = len(drawn.indices)
        own = drawn.micro_batches if self.own(count, drawn.after.micro_batches - count) else []
        return own, [drawn.micro_batches[0]] * (-(-count // self.processes) - len(own))


@dataclass(slots=True)
class Drawn:
    """A loaded step: this process's micro-batches, and the samples of everyone's."""

    micro_batches: Sequence[MicroBatch]
    indices: Sequence[Sequence[int]]
    after: Position
    counts: Mapping[str, int] | None = None
    """Numbers for the step's row, by name, which are the same on every process."""


class Source(ABC):
    """Data cut into steps and micro-batches."""

    _batched = False
    """Whether each item is already a batch."""
    _endless = False
    """Whether it is certain that no epoch ends."""

    @abstractmethod
    def _read(self, start: Position, reading: Reading) -> Generator[Drawn]:
        """The steps from `start` to the end of its epoch."""

    @abstractmethod
    def _settings(self, position: Position, reading: Reading) -> dict[str, Any]:
        """What decides the samples of a step, for a run that has reached `position`."""

    @abstractmethod
    def _micro_batching(self) -> int | None:
        """The setting that fixes the micro-batches, or None if they follow the process count."""

    @abstractmethod
    def _samples(self, start: Position, steps: int, reading: Reading) -> list[list[int]]:
        """The sample indices of the step that comes `steps` steps after `start`."""

    @abstractmethod
    def _adopt(self, position: Position, reading: Reading) -> Position:
        """Where to go on from a position that was reached under other settings."""

    def _steps_until(self, start: Position, epoch: int, reading: Reading) -> int | None:
        """The steps from `start` to the beginning of `epoch`, if that is cheap to know."""
        return None

    def _may_be_endless(self) -> bool:
        return False

    def _objects(self) -> dict[str, Any]:
        """The script's objects that loading calls."""
        return {}

    def _fixed_length(self) -> int | None:
        return None

    def _sample(self, reading: Reading) -> list[Sketch]:
        """Sketches of the same few samples at every launch, made with no effect on the data."""
        return []

    def _is_plain(self) -> bool:
        """Whether `_sample` runs none of the script's code, and so gives the same each time."""
        return False

    def _shard_generators(self) -> dict[str, tuple[int, Any]]:
        """By path, the id and the first state of each generator inside a stream's shards."""
        return {}

    def _start_shards(self, states: Mapping[int, Any]) -> None:  # noqa: B027
        """Give those generators, by id, other first states."""

    def _watch_first_items(  # noqa: B027
        self, stored: dict[str, Any], name: str, on_change: Callable[[], None] | None
    ) -> None:
        """Keep sketches of a validation stream's first items in `stored[name]`.

        If it has others, the next pass refuses, unless there is an `on_change` to call.
        """


def as_source(data: Any, argument: str) -> Source:
    if isinstance(data, Source):
        return data
    for framework in frameworks.loaded():
        if isinstance(source := framework.source(data), Source):
            return source
    advice = "Write treadle.Batches(data, batch_size=32), or pass a DataLoader."
    if hasattr(data, "__iter__") and not hasattr(data, "__getitem__"):
        advice = (
            "If it gives batches, as a wrapper around a DataLoader does, write "
            "treadle.Stream(data, batch_size=None). If it gives samples, pass a batch size."
        )
    raise UsageError(
        f"{argument} must be a data source, not a bare {type(data).__name__}. {advice}"
    )


class PerEpoch(Generic[T]):
    """A setting given once, or as a list with one value per epoch whose last value repeats."""

    def __init__(self, name: str, given: Any, check: Callable[[str, Any], T]) -> None:
        listed = given if isinstance(given, list | tuple) else [given]
        if not listed:
            raise UsageError(f"{name} is an empty list. Give one value, or one per epoch.")
        self.values = [check(name, value) for value in listed]
        while len(self.values) > 1 and self.values[-1] == self.values[-2]:
            self.values.pop()

    def __getitem__(self, epoch: int) -> T:
        return self.values[min(epoch, len(self.values) - 1)]

    def setting(self) -> T | list[T]:
        return self.values[0] if len(self.values) == 1 else self.values


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def cut(size: int, micro_batch_size: int | None, split: int) -> list[slice]:
    """A step's `size` samples as micro-batches: of the given size, or else `split` even ones."""
    if micro_batch_size is not None:
        return [slice(at, at + micro_batch_size) for at in range(0, size, micro_batch_size)]
    if (parts := min(split, size)) == 1:
        return [slice(0, size)]
    return [slice(-(-i * size // parts), -(-(i + 1) * size // parts)) for i in range(parts)]
