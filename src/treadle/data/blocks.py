"""Reading a shard in blocks, so that a place in it can be stored without any sample."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from treadle import frameworks
from treadle.data import order
from treadle.data.opened import Opened
from treadle.data.shard import Shard
from treadle.seeds import Seeds


@dataclass(frozen=True, slots=True)
class Mark:
    """A place in a shard. It is part of the stored format.

    `used` items have been handed out in this epoch. To go on, load `state`, which the iterator
    had after `start` items, and read from there. Without a state, `start` is 0.
    """

    used: int = 0
    start: int = 0
    state: Any = None
    stateful: bool = False
    ended: bool = False


@dataclass(frozen=True, slots=True)
class Block:
    """Items in the order they are used, and the place in the shard of each."""

    items: list[Any]
    places: list[int]
    before: Mark
    after: Mark

    def mark(self, used: int) -> Mark:
        """The place once `used` items of the shard have been handed out."""
        if used >= self.after.used:
            return self.after
        return Mark(used, self.before.start, self.before.state, self.after.stateful)


@dataclass(frozen=True)
class Request:
    """One shard's part of an epoch, from `mark` on, in blocks of `size` items."""

    shard: Shard
    mark: Mark
    epoch: int
    seeds: Seeds
    size: int
    shuffle: bool
    check_storable: Callable[[Any, str], None] | None


def read_blocks(request: Request) -> Generator[Block]:
    """The blocks that hold the items after the mark. The last is the one that has `ended`."""
    shard, mark, reader = request.shard, request.mark, object()
    check = request.check_storable
    try:
        while not mark.ended:
            shard.reader = reader
            request.seeds.apply("open", 0)
            with frameworks.one_thread():
                opened = shard.open(request.epoch, mark.state)
            at = Mark(mark.start, mark.start, mark.state)
            # If a validation reads the same object meanwhile, it is opened again at the mark.
            while not at.ended and (shard.reader is reader or not opened.shared):
                block = _read_block(opened, at, request)
                at = block.after
                if check is not None:
                    # At once, since the first save may be hours away.
                    check(at.state, "The state of a stream's shard")
                    check = None
                if at.used > mark.used or at.ended:
                    mark = at
                    yield block
    finally:
        if shard.reader is reader:
            shard.rewind()


def _read_block(opened: Opened, before: Mark, request: Request) -> Block:
    first = before.used
    request.seeds.apply("read", first)
    with frameworks.one_thread():
        items = opened.take(request.size)
        stop, ended = first + len(items), len(items) < request.size
        state = None if ended else opened.state()
    stateful = opened.keeper is not None
    after = Mark(stop, 0 if state is None else stop, state, stateful, ended)
    if not request.shuffle:
        return Block(items, list(range(first, stop)), before, after)
    turns = order.ranked(request.seeds.key("shuffle", first), len(items)).tolist()
    return Block([items[turn] for turn in turns], [first + turn for turn in turns], before, after)
