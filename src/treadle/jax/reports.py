"""A micro-batch's metrics as a result of a compiled function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from treadle.jax.inputs import Passing, compiling, samples_of
from treadle.learners import tracing
from treadle.learners.protocol import Loss, Report


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A report as a pytree.

    For each gap in `pattern`, `places` has its place in `Inputs.passing`, or None for an array.
    """

    arrays: list[jax.Array]
    pattern: tracing.Pattern = field(metadata={"static": True})
    places: tuple[int | None, ...] = field(metadata={"static": True})

    def report(self, arrays: Sequence[Any], passing: Sequence[Any]) -> Report:
        """The metrics, with `arrays` in the places of its own."""
        given = iter(arrays)
        return self.pattern.filled([next(given) if p is None else passing[p] for p in self.places])


def traced(call: Callable[[], Any], words: jax.Array) -> tuple[Loss | None, Packed]:
    """`learner.measure`, inside a function that is being traced."""
    samples = samples_of(words)
    loss, pattern, leaves = tracing.traced(
        call, samples, lambda leaf: isinstance(leaf, jax.Array | Passing), compiled=compiling()
    )
    # The host knows the number of samples, which is most metrics' weight.
    leaves = [Passing(0) if leaf is samples else leaf for leaf in leaves]
    places = tuple(leaf.place if type(leaf) is Passing else None for leaf in leaves)
    return loss, Packed([leaf for leaf in leaves if type(leaf) is not Passing], pattern, places)
