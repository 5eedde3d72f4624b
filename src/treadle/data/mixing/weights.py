"""How many samples each dataset gives to a step. It is part of the stored format."""

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from treadle.core import frameworks
from treadle.core.isolation import isolated
from treadle.core.seeds import Seeds
from treadle.core.walk import is_run, walk
from treadle.errors import UsageError, choices

SAMPLE = 1 << 48
"""Shares are whole numbers of this many parts to a sample, so adding them loses nothing."""
_COMPARED_STEPS = sorted({*range(1, 17), *(round(16 * 1.25**power) for power in range(84))})


class MixWeights:
    """A dict of weights by name, or a function of the step that gives one."""

    def __init__(self, given: Any, names: Sequence[str], batch_size: int) -> None:
        self._names, self._batch_size = names, batch_size
        self.function = given if callable(given) else None
        self._values: list[float] = []
        self._shares: list[int] = []
        self._probed: dict[int, list[float]] | None = None
        self._given = given
        self._in_use: dict[str, float] | None = None
        if self.function is None:
            self._take(given, "weights")

    def shares(self, step: int, seeds: Seeds) -> list[int]:
        """Each dataset's part of the step. They add up to the batch size."""
        if self.function is not None:
            seeds.apply("weights", step)
            self._take(self.function(step), f"weights({step})")
        else:
            self._check_unchanged()
        return self._shares

    def _check_unchanged(self) -> None:
        """Before the first step, the script may have used the dict for another mixture."""
        now = {name: float(value) for name, value in self._given.items()}
        if self._in_use is None:
            self._in_use = now
        elif now != self._in_use:
            raise UsageError(
                f"The dict of weights has changed to {now}, and a Mix reads a dict only once. "
                "For weights that change, pass a function of the step: lambda step: weights."
            )

    def probe(self, seeds: Seeds) -> None:
        """Note what the function gives at a few steps, before any handler has run."""

        def ratios() -> Iterator[tuple[int, list[float]]]:
            for step in _COMPARED_STEPS:
                self.shares(step, seeds)
                yield step, self._ratios()

        if self.function is not None and self._probed is None:
            # A run that it can reach already is an earlier one, which stands at another step.
            found = walk({"": self.function}, most=2000)
            self._probed = {} if any(is_run(f.value) for f in found) else dict(isolated(ratios))

    def settings(self, done: int) -> dict[str, Any]:
        """What a resume compares. The weights of steps to come are free to change."""
        if self.function is None:
            return {"weights": self._ratios()}
        past = {at: ratios for at, ratios in (self._probed or {}).items() if at <= done}
        named = {f"weights at step {at}": ratios for at, ratios in past.items()}
        if not past or len(past) < sum(at <= done for at in _COMPARED_STEPS):
            return named
        # So a dict may become a function that gave the same so far, as for a final annealing.
        steady = np.allclose([*past.values()], past[1], rtol=1e-6, atol=0)
        return {"weights": past[1] if steady else "moving with the step", **named}

    def _ratios(self) -> list[float]:
        return [value / sum(self._values) for value in self._values]

    def _take(self, given: Any, what: str) -> None:
        if (values := self._checked(given, what)) == self._values:
            return
        sums = [*itertools.accumulate(map(Fraction, values), initial=Fraction())]
        ends = [round(each / sums[-1] * self._batch_size * SAMPLE) for each in sums]
        self._values, self._shares = values, [end - at for at, end in itertools.pairwise(ends)]

    def _checked(self, given: Any, what: str) -> list[float]:
        if not isinstance(given, Mapping):
            raise UsageError(
                f"{what} is a {type(given).__name__}. It must be a dict with a number for each "
                f"dataset, as in {dict.fromkeys(self._names, 1)}."
            )
        for name in given:
            if name not in self._names:
                advice = choices(str(name), self._names)
                raise UsageError(f"{what} names no dataset {name!r}. {advice}")
        values = []
        for name in self._names:
            if name not in given:
                raise UsageError(f"{what} lacks {name!r}. To leave it out, give it the weight 0.")
            value = given[name]
            if frameworks.is_array(value) and not value.shape:
                value = frameworks.to_numpy(value).item()
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise UsageError(f"{what} gives {name!r} {value!r}. Use a number, 0 or more.")
            values.append(float(value))
        if not any(values):
            raise UsageError(f"{what} gives every dataset 0. At least one needs more.")
        return values


def apportion(shares: Sequence[int], owed: Sequence[int]) -> tuple[list[int], list[int]]:
    """A step's counts, and what each dataset is then owed: its shares so far, less its counts.

    Each count is its share, rounded up for those that are owed most and down for the rest. This is
    the greedy rule of the carpool problem: whatever the shares, none of n datasets is ever owed,
    or owes, more than (n - 1) / 2 samples.
    """
    counts = [share // SAMPLE for share in shares]
    parts = [share % SAMPLE for share in shares]
    after = [before + part for before, part in zip(owed, parts, strict=True)]
    waiting = sorted((place for place, part in enumerate(parts) if part), key=lambda i: -after[i])
    for place in waiting[: sum(parts) // SAMPLE]:
        counts[place] += 1
        after[place] -= SAMPLE
    return counts, after
