"""Making steps from the blocks of several shards."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from treadle.data.blocks import Block, Mark
from treadle.data.suppliers import Local, Remote


@dataclass(frozen=True, slots=True)
class Taken:
    """A step's items, in parts that each come from one shard, and the cursor after them."""

    parts: list[list[Any]]
    indices: list[list[int]]
    cursor: dict[str, Any]

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


def read_cursor(cursor: Any, shards: int) -> tuple[int, list[Mark]]:
    """The shard whose turn it is, and the place in each. None is the start of an epoch."""
    if cursor is None:
        return 0, [Mark()] * shards
    return cursor["turn"], [Mark(**mark) for mark in cursor["shards"]]


class Interleaving:
    """One pass over the shards. A step has a part for each of `sizes`.

    With `rotate` the shards give a part each in turn. Without, each is read to its end.
    """

    def __init__(
        self,
        supplier: Local | Remote,
        turn: int,
        marks: list[Mark],
        sizes: Sequence[int],
        *,
        rotate: bool,
        drop_last: bool,
    ) -> None:
        self._supplier = supplier
        self._turn = turn
        self._marks = marks
        self._stored = [_stored(mark) for mark in marks]
        self._sizes = sizes
        self._rotate = rotate
        self._least = sum(sizes) if drop_last else 1
        self._blocks: dict[int, Block] = {}
        self._ahead: deque[Taken] = deque()

    def take(self) -> Taken | None:
        """The next step, or None at the end."""
        return self._ahead.popleft() if self.has_more() else None

    def has_more(self) -> bool:
        """Only reading the next step shows whether there is one. It is kept for `take`."""
        if not self._ahead:
            parts, indices = [], []
            for size in self._sizes:
                items, own = self._part(size)
                if items:
                    parts.append(items)
                    indices.append(own)
            step = Taken(parts, indices, {"turn": self._turn, "shards": list(self._stored)})
            if step.size >= self._least:
                self._ahead.append(step)
        return bool(self._ahead)

    def next_epoch(self) -> dict[str, Any] | None:
        """Once it has ended, the cursor with which the shards' own generators go on."""
        marks = [_stored(Mark(generators=mark.generators)) for mark in self._marks]
        return {"turn": 0, "shards": marks} if any(m.generators for m in self._marks) else None

    def put_back(self, step: Taken) -> None:
        self._ahead.appendleft(step)

    def close(self) -> None:
        self._supplier.close()

    def _part(self, size: int) -> tuple[list[Any], list[int]]:
        count = len(self._marks)
        for shard in (each % count for each in range(self._turn, self._turn + count)):
            items, places = self._from_shard(shard, size)
            if items:
                self._turn = (shard + 1) % count if self._rotate else shard
                return items, [place * count + shard for place in places]
        return [], []

    def _from_shard(self, shard: int, size: int) -> tuple[list[Any], list[int]]:
        items: list[Any] = []
        places: list[int] = []
        while len(items) < size and not (mark := self._marks[shard]).ended:
            block = self._blocks.pop(shard, None) or self._supplier.block(shard)
            first = mark.used - block.before.used
            wanted = slice(first, first + size - len(items))
            items += block.items[wanted]
            places += block.places[wanted]
            mark = self._marks[shard] = block.mark(block.before.used + wanted.stop)
            self._stored[shard] = _stored(mark)
            if mark is not block.after:
                self._blocks[shard] = block
        return items, places


_FIELDS = [field.name for field in fields(Mark)]


def _stored(mark: Mark) -> dict[str, Any]:
    # `asdict` would copy the iterator's state at every step.
    found = {name: getattr(mark, name) for name in _FIELDS}
    return {name: value for name, value in found.items() if value is not None or name == "state"}
