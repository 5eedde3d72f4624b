"""The four commands that the engine knows, their replies, and streams of them."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any

from treadle.core.arguments import number, optional_whole_number
from treadle.errors import UsageError
from treadle.storage.fs.locations import Location


@dataclass(frozen=True)
class Train:
    """Do `steps` more steps, or go on `until` the run has done that many.

    It ends early after a step at which `when(run)` is true, which must be so on every process, or
    once `seconds` have passed. With `metrics=False` the reply holds none, so that its memory does
    not grow with the steps, and on several processes `when` may see old ones.
    """

    steps: int | None = None
    _: KW_ONLY
    until: int | None = None
    when: Callable[[Any], bool] | None = None
    seconds: float | None = None
    metrics: bool = True

    def __post_init__(self) -> None:
        optional_whole_number("steps", self.steps, least=0)
        optional_whole_number("until", self.until, least=0)
        if self.seconds is not None:
            number("seconds", self.seconds, zero=True)
        both = self.steps is not None and self.until is not None
        if both or (self.steps, self.until, self.when, self.seconds) == (None,) * 4:
            raise UsageError("Write Train(100) for 100 more steps, or Train(until=100), not both.")


@dataclass(frozen=True, init=False)
class Validate:
    """Validate on the named sets, or on all. With `schedulers=False` no scheduler sees it."""

    names: tuple[str, ...]
    schedulers: bool

    def __init__(self, *names: str, schedulers: bool = True) -> None:
        if not all(isinstance(name, str) for name in names):
            raise UsageError(
                "Validate takes the names of validation sets, as in Validate('valid'). "
                "For other data use run.evaluate(data)."
            )
        object.__setattr__(self, "names", tuple(dict.fromkeys(names)))
        object.__setattr__(self, "schedulers", schedulers)


@dataclass(frozen=True)
class Checkpoint:
    """Save the run in its directory, or at `path`, where it is never cleaned up.

    With `wait=False` the reply comes once the state is copied, and the files follow while
    training goes on.
    """

    path: str | os.PathLike[str] | None = None
    _: KW_ONLY
    wait: bool = True


@dataclass(frozen=True)
class Stop:
    """End the stream."""


@dataclass(frozen=True)
class Trained:
    """The reply to `Train`. `metrics` is the merge of `per_step`, which has a dict per step."""

    step: int
    metrics: dict[str, Any]
    per_step: list[dict[str, Any]]
    stop_requested: bool


@dataclass(frozen=True)
class Validated:
    """The reply to `Validate`."""

    step: int
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Saved:
    """The reply to `Checkpoint`. No two saves share an `id`."""

    step: int
    path: Location
    id: str


@dataclass(frozen=True)
class Best:
    """The best validation so far. `path` is None if its checkpoint is not stored."""

    step: int
    value: float
    path: Location | None


Workload = Train | Validate | Checkpoint | Stop
Workloads = Generator[Workload, Any, None]


class Plan(ABC):
    """For `run.execute`: workloads that follow from the saved state alone, as `fit`'s do.

    A later launch knows what is left to do, so a signal may cut a validation short, and an error
    in one still saves the last step. A plan saves on a cadence of its own.
    """

    name: str
    """The same at every launch. It tells this plan from the script's others."""
    steps: int | None = None
    epochs: int | None = None
    """The totals at which it will end at the latest, for the progress bar."""
    saves: bool = True
    """Whether the run may also save unasked, as it does before it leaves on an error."""
    finished: bool = False
    """Set it when nothing is left to do. To return without that is to pause."""

    def executing(self) -> AbstractContextManager[object]:
        """Entered around the work, before the run changes anything. It may refuse to begin."""
        return nullcontext()

    def is_over(self) -> bool:
        """Whether the run has finished it already, or has gone past it."""
        return False

    def validates(self, name: str, after: tuple[int, int] | None = None) -> bool:
        """Whether it may validate this set: ever, or right `after` a step that ends an epoch."""
        return True

    @abstractmethod
    def workloads(self) -> Workloads:
        """A generator, which is sent each workload's reply."""


def as_generator(workloads: Any) -> Workloads:
    if isinstance(workloads, Plan):
        if not isinstance(getattr(workloads, "name", None), str):
            raise UsageError(f'Give {type(workloads).__name__} a name, as in name = "my fit".')
        workloads = workloads.workloads()
    if isinstance(workloads, Generator):
        return workloads
    if isinstance(workloads, Iterable):
        return (workload for workload in workloads)
    hint = (
        "Call it: execute(plan(run))" if inspect.isfunction(workloads) else "Write execute([...])"
    )
    raise UsageError(
        f"execute takes a generator or a list of workloads, not {workloads!r}. {hint}."
    )


def next_workload(workloads: Workloads, reply: Any) -> Workload:
    """Send the last workload's reply, and get the next."""
    try:
        workload = workloads.send(reply)
    except StopIteration:
        return Stop()
    if not isinstance(workload, Train | Validate | Checkpoint | Stop):
        raise UsageError(
            f"{workload!r} is not a workload. Yield treadle.Train(steps), "
            "Validate(), Checkpoint() or Stop()."
        )
    return workload
