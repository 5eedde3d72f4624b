"""What a run is: the settings that must hold on resuming, and the environment that should."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle import frameworks
from treadle.data.source import Position
from treadle.errors import UsageError
from treadle.feed import Feed
from treadle.group import Group
from treadle.learner import Learner

_MOST_LISTED = 6


@dataclass(frozen=True)
class Description:
    seed: int
    exact: bool
    feed: Feed
    learner: Learner

    def settings(self, position: Position) -> dict[str, dict[str, Any]]:
        return {
            "data": {"seed": self.seed, **self.feed.settings(position)},
            "learner": self.learner.settings(),
        }

    def summary(self, position: Position) -> dict[str, str]:
        """The settings as text, for people, without the shape of every weight."""
        settings = self.settings(position)
        both = settings["data"] | settings["learner"]
        return {name: repr(value) for name, value in both.items() if "shape of " not in name}

    def environment(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "machine": platform.machine(),
            "numpy": np.__version__,
            "exact": self.exact,
            "micro-batch size": self.feed.source._micro_batching(),
            "processes": None if self.exact else self.feed.reading.processes,
        }
        for framework in frameworks.loaded():
            found |= framework.environment()
        return found | self.learner.environment()


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """What differs, as text with both values. Empty if nothing does.

    A name on one side only is no change: libraries gain options from version to version.
    """
    listed = [
        f"{name} was {old[name]!r} and is now {new[name]!r}"
        for name in old
        if name in new and old[name] != new[name]
    ]
    more = [f"and {len(listed) - _MOST_LISTED} more"] if len(listed) > _MOST_LISTED else []
    return "; ".join(listed[:_MOST_LISTED] + more)


def check_same_everywhere(settings: Mapping[str, Any], group: Group) -> None:
    everyone = group.gather(settings)
    for rank, own in enumerate(everyone):
        if differences := changes(everyone[0], own):
            raise UsageError(
                f"Every process must build the same run, and going from process 0 to {rank}, "
                f"{differences}. Seed any split of the data, and split neither the data nor the "
                "seed by rank: Treadle deals out the micro-batches, each with its own seed."
            )
