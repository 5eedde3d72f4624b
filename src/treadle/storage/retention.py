"""Which of a run's checkpoints stay."""

import enum
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Final

from treadle.arguments import optional_whole_number, whole_number
from treadle.errors import UsageError


@dataclass(frozen=True)
class Keep:
    """For `Run(keep=)`: the `last` newest checkpoints stay, or all with None, and the `best` best.

    So does each whose step is a multiple of `every`, and `fit` saves at those steps.
    """

    last: int | None = 3
    best: int = 1
    every: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "last", optional_whole_number("Keep's last", self.last))
        object.__setattr__(self, "best", whole_number("Keep's best", self.best, least=0))
        every = optional_whole_number("Keep's every, a number of steps,", self.every)
        object.__setattr__(self, "every", every)


class Stored(enum.Enum):
    """Stands for an argument that was not given, so that the run's stored value holds."""

    STORED = enum.auto()

    def __repr__(self) -> str:
        return "<as stored>"


STORED: Final = Stored.STORED


def as_keep(given: Any) -> Keep | Stored:
    if isinstance(given, Keep | Stored):
        return given
    try:
        return Keep(given)
    except UsageError:
        raise UsageError(
            "keep must be a whole number of at least 1, None for all, or a "
            f"treadle.Keep(last=3, best=1, every=None), not {given!r}."
        ) from None


class Retention:
    """A run's `Keep`, and the steps that it spares besides. Each manifest stores them."""

    def __init__(self, given: Keep | Stored) -> None:
        self.keep = given if isinstance(given, Keep) else Keep()
        self.is_stored = False
        """Whether the newest checkpoint was saved under this very policy."""
        self._given = given
        self._through: int | None = None
        self._best: set[int] = set()

    def take_up(self, stored: Mapping[str, Any]) -> None:
        keep = Keep(stored["last"], stored["best"], stored["every"])
        if self._given is STORED:
            self.keep, self._through = keep, stored["through"]
        self._best = set(stored["best_steps"])
        self.is_stored = self.keep == keep and self._through == stored["through"]

    def entry(self, best: Collection[int], saved: Callable[[int], bool]) -> dict[str, Any]:
        """For a manifest. A best that has no checkpoint does not replace those that have one."""
        steps = {*filter(saved, best)}
        steps |= {*filter(saved, self._best)} if len(steps) < len(best) else set()
        return {**asdict(self.keep), "through": self._through, "best_steps": sorted(steps)}

    def lasts(self, step: int) -> bool:
        """Whether the step's checkpoint stays, however many follow."""
        return self.keep.last is None or bool(self.keep.every and step % self.keep.every == 0)

    def surplus(self, steps: Sequence[int], not_finite: Callable[[int], int | None]) -> list[int]:
        """Those of the sorted `steps` that may go.

        `not_finite` counts a checkpoint's weights that are NaN or infinite, and is None unless it
        is surely the run's own. It may have to read files, so it is asked about few.
        """
        last, every = self.keep.last, self.keep.every
        if last is None:
            return []
        first = -1 if self._through is None else self._through
        older = [s for s in steps[:-last] if s > first and s not in self._best]
        older = [s for s in older if not every or s % every]
        if not older:
            return []
        own = (step for step in reversed(steps) if not_finite(step) is not None)
        newest = [*itertools.islice(own, last)]
        older = [s for s in older if not_finite(s) is not None and s < newest[-1]]
        # A model may hold infinities on purpose, as a mask does, so the fewest count as none.
        soundest = min((*newest, *older), key=lambda s: (not_finite(s), -s), default=None)
        return [step for step in older if step != soundest]
