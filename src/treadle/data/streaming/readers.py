"""A stream's readers. Each owns some shards, keeps a few open, and fills its rows of a step."""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.core.seeds import Seeds
from treadle.data import order
from treadle.data.source import micro_batch_slices
from treadle.data.streaming.blocks import Mark, ShardReader

SHARDS_PER_READER = 8
_OPEN_IN_ALL = 96
_OPEN_AT_FIRST = 16
_SEEMS_ENDLESS = 1_000_000


@dataclass(frozen=True)
class Share:
    """A reader's rows of a step, and its shards in the order in which it opens them."""

    rows: range
    shards: list[int]


def deal(shards: int, readers: int, size: int, seeds: Seeds | None) -> list[Share]:
    """Shards go in proportion to rows, so that readers run dry together. `seeds` shuffles them."""
    rows = [range(size)[part] for part in micro_batch_slices(size, None, readers)]
    owned: list[list[int]] = [[] for _ in rows]
    loads = [(0.0, reader) for reader in range(readers)]
    for shard in range(shards):
        reader = loads[0][1]
        owned[reader].append(shard)
        heapq.heapreplace(loads, (len(owned[reader]) / len(rows[reader]), reader))
    if seeds is not None:
        places = order.ranked(seeds.key("shards"), shards).tolist()
        owned = [sorted(each, key=places.__getitem__) for each in owned]
    return [Share(*pair) for pair in zip(rows, owned, strict=True)]


def room(readers: int, longest: int = 0) -> int:
    """How many shards a reader keeps open, when one of them has given `longest` items.

    A shard may be endless, and those that wait must still get their turn.
    """
    few = min(_OPEN_IN_ALL // readers, _OPEN_AT_FIRST + longest // _OPEN_AT_FIRST)
    return max(few, 1) + longest // _SEEMS_ENDLESS


@dataclass(slots=True)
class Rows:
    """What a reader gave in a step, the marks that moved, and whether that was all it had."""

    items: list[Any]
    indices: list[int]
    marks: dict[int, Mark]
    dry: bool


class Reader:
    """Its next rows follow from the marks and the step's number, so nothing else is stored.

    `readers` is their number, or None to read the shards one after another. `seeds` shuffles.
    """

    def __init__(
        self,
        share: Share,
        marks: Sequence[Mark | None],
        open_shard: Callable[[int], ShardReader],
        readers: int | None,
        seeds: Seeds | None,
    ) -> None:
        self._share, self._count, self._open_shard = share, len(marks), open_shard
        self._readers, self._seeds = readers, seeds
        self._places = {shard: place for place, shard in enumerate(share.shards)}
        left = {s: mark for s in share.shards if not (mark := marks[s] or {}).get("ended")}
        self._open = {shard: open_shard(shard) for shard in left if "used" in left[shard]}
        self._waiting = deque(shard for shard in left if shard not in self._open)
        self._moved = {*self._open}
        self._ended: dict[int, Mark] = {}
        self._admit()

    def take(self, step: int) -> Rows:
        items: list[Any] = []
        indices: list[int] = []
        self._settle()
        while (wanted := len(self._share.rows) - len(items)) and self._open:
            for shard in self._turns(step)[:wanted]:
                taken, places = self._open[shard].take(wanted if len(self._open) == 1 else 1)
                items += taken
                indices += [place * self._count + shard for place in places]
                self._moved.add(shard)
            self._settle()
        marks, self._ended = self._ended, {}
        marks |= {shard: self._open[shard].mark() for shard in self._moved}
        self._moved.clear()
        return Rows(items, indices, marks, not self._open)

    def close(self) -> None:
        for each in self._open.values():
            each.close()

    def _turns(self, step: int) -> list[int]:
        if (seeds := self._seeds) is not None and len(self._open) > 1:
            return sorted(self._open, key=lambda s: seeds.derive("turn", step * self._count + s))
        shards = sorted(self._open, key=self._places.__getitem__)
        first = step * len(self._share.rows) % len(shards)
        return shards[first:] + shards[:first]

    def _settle(self) -> None:
        """Replace the shards that have ended, so that every open one has a next item."""
        while True:
            for shard in [shard for shard in self._moved if self._open[shard].ended]:
                self._ended[shard] = self._open.pop(shard).mark()
                self._moved.remove(shard)
            if not self._admit():
                return

    def _admit(self) -> bool:
        if not self._waiting:
            return False
        longest = max((each.used for each in self._open.values()), default=0)
        most, before = room(self._readers, longest) if self._readers else 1, len(self._open)
        while self._waiting and len(self._open) < most:
            shard = self._waiting.popleft()
            self._open[shard] = self._open_shard(shard)
            self._moved.add(shard)
        return len(self._open) > before
