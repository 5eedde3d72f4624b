"""One pass over a stream's shard, and whether its iterator's state can be relied on."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import UsageError

REUSE = (
    "To read it again, for another epoch, validation or Run, pass a function that makes a new "
    "iterator each time, as in treadle.Stream(lambda epoch: read_samples(), batch_size=32)."
)


@dataclass
class Opened:
    """An iterator, and the object with its `state_dict` if there is one."""

    iterator: Iterator[Any]
    keeper: Any
    shared: bool
    """Whether opening the shard again moves this iterator too."""
    replays: bool = False
    """Whether loading a state makes some earlier items again."""
    owes_items: bool = False
    """Whether an earlier pass found items in this same iterator."""
    gave_items: bool = False
    ended: bool = False

    def take(self, count: int) -> list[Any]:
        before = _generators() if self.replays else None
        items = []
        # `islice` would call `__iter__` again, and some iterators start afresh there.
        with contextlib.suppress(StopIteration):
            for _ in range(count):
                items.append(next(self.iterator))
        if self.replays and _generators() != before:
            # A replay would come under another block's seeds, and so draw other numbers.
            self.keeper, self.replays = None, False
        self.gave_items, self.ended = self.gave_items or bool(items), len(items) < count
        if self.owes_items and not self.gave_items:
            raise used_up(self.iterator)
        return items

    def state(self) -> Any:
        return None if self.keeper is None else copy.deepcopy(self.keeper.state_dict())


def used_up(iterator: Any) -> UsageError:
    return UsageError(
        f"The shard is a {type(iterator).__name__}, which can be read once, and has been. {REUSE}"
    )


def _generators() -> tuple[Any, ...]:
    """A value that changes with any draw from the global generators that loading code uses."""
    numpy_state: Any = np.random.get_state(legacy=False)
    words = [np.asarray(part).tobytes() for part in numpy_state["state"].values()]
    torch = sys.modules.get("torch")
    return random.getstate(), words, torch and torch.get_rng_state().numpy().tobytes()
