"""The four commands that the loop knows, and its replies."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from treadle.core.arguments import optional_whole_number
from treadle.errors import UsageError
from treadle.storage.fs.locations import Location


@dataclass(frozen=True)
class Train:
    """Do `steps` more steps, or go on `until` the run has done that many.

    It ends early after a step at which `when(run)` is true, which must be so on every process.
    """

    steps: int | None = None
    _: KW_ONLY
    until: int | None = None
    when: Callable[[Any], bool] | None = None

    def __post_init__(self) -> None:
        optional_whole_number("steps", self.steps, least=0)
        optional_whole_number("until", self.until, least=0)
        both = self.steps is not None and self.until is not None
        if both or (self.steps, self.until, self.when) == (None,) * 3:
            raise UsageError("Write Train(100) for 100 more steps, or Train(until=100), not both.")


@dataclass(frozen=True, kw_only=True)
class Leg(Train):
    """The `Train` of `fit`, which also ends once `seconds` have passed.

    Its reply holds no metrics, so its memory does not grow with the steps, and on several
    processes `when` may see old ones.
    """

    seconds: float


@dataclass(frozen=True, init=False)
class Validate:
    """Validate on the named sets, or on all."""

    names: tuple[str, ...]

    def __init__(self, *names: str) -> None:
        if not all(isinstance(name, str) for name in names):
            raise UsageError(
                "Validate takes the names of validation sets, as in Validate('valid'). "
                "For other data use run.evaluate(data)."
            )
        object.__setattr__(self, "names", tuple(dict.fromkeys(names)))


class Glance(Validate):
    """A validation off the cadence, whose result no scheduler sees."""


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


Workload = Train | Validate | Checkpoint | Stop
