"""Reading a shard in blocks, so that a place in it can be stored without any sample."""

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, replace
from typing import Any

from treadle import frameworks
from treadle.core.fingerprints import Sketch, changed_leaf, sketch
from treadle.core.generators import key_of
from treadle.data import order
from treadle.data.opened import Opened
from treadle.data.shard import Shard
from treadle.errors import UsageError
from treadle.seeds import Seeds

_HEAD = 4


@dataclass(frozen=True, slots=True)
class Mark:
    """A place in a shard. It is part of the stored format.

    `used` items have been handed out in this epoch. To go on, load `state`, which the iterator
    had after `start` items, and read from there. Without a state, `start` is 0.

    `generators` has the states of the shard's own at the epoch's start, or at its end once it has
    `ended`, where they are not the first ones. `drawn` has them at `start`, if they move from
    item to item. `head` has sketches of the epoch's first items.
    """

    used: int = 0
    start: int = 0
    state: Any = None
    stateful: bool = False
    ended: bool = False
    generators: dict[str, Any] | None = None
    head: list[Sketch] | None = None
    drawn: dict[str, Any] | None = None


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
        return replace(self.before, used=used, stateful=self.after.stateful, head=self.after.head)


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
    name: str | None = None
    """What the data is called, if it is to be refused when its first items are not the mark's."""
    shared: Collection[str] = ()
    """The paths of its generators that an earlier shard has too."""


def read_blocks(request: Request) -> Generator[Block]:
    """The blocks that hold the items after the mark. The last is the one that has `ended`."""
    shard, mark, reader = request.shard, request.mark, object()
    check, name = request.check_storable, request.name
    try:
        while not mark.ended:
            shard.reader = reader
            at = replace(mark, used=mark.start)
            opened, states = _open(request, at)
            # If a validation reads the same object meanwhile, it is opened again at the mark.
            while not at.ended and (shard.reader is reader or not opened.shared):
                block = _read_block(opened, states, at, request)
                if name is not None and not at.used and mark.head is not None:
                    disturbed, name = _check_head(request, block.after.head or [], name), None
                    if disturbed:
                        break
                at = block.after
                if check is not None:
                    # At once, since the first save may be hours away.
                    check(at.state, "The state of a stream's shard")
                    check = None
                if at.used > mark.used or at.ended:
                    mark, name = at, None
                    yield block
    finally:
        if shard.reader is reader:
            shard.rewind()


def _open(request: Request, at: Mark) -> tuple[Opened, dict[str, Any]]:
    states = request.shard.first_states | (at.generators or {})
    request.seeds.apply("open", 0)
    with frameworks.one_thread(), request.shard.drawing(states):
        opened = request.shard.open(request.epoch, at.state)
    return opened, states | (at.drawn or {})


def _read_block(opened: Opened, states: dict[str, Any], before: Mark, request: Request) -> Block:
    first, shard, earlier = before.used, request.shard, dict(states)
    request.seeds.apply("read", first)
    with frameworks.one_thread(), shard.drawing(states):
        items = opened.take(request.size)
        stop, ended = first + len(items), len(items) < request.size
        state = None if ended else opened.state()
        for path in request.shared if not first else ():
            # Each shard draws from its own copy, which must not go on as the others' do.
            if (generator := shard.generators[path][1]).get() != shard.first_states[path]:
                generator.seed(request.seeds.derive("generator", 0) ^ key_of(generator.get()))
    generators, drawn = before.generators, before.drawn
    if states != earlier and state is not None:
        # In the first block it may also have drawn the epoch's order, which must be drawn again.
        state, drawn = (state, dict(states)) if first else (None, None)
    if ended:
        generators = {k: v for k, v in states.items() if v != shard.first_states.get(k, v)} or None
    head = before.head if first else [sketch(item) for item in items[:_HEAD]]
    start = 0 if state is None else stop
    after = Mark(stop, start, state, opened.keeper is not None, ended, generators, head, drawn)
    if not request.shuffle:
        return Block(items, list(range(first, stop)), before, after)
    turns = order.ranked(request.seeds.key("shuffle", first), len(items)).tolist()
    return Block([items[turn] for turn in turns], [first + turn for turn in turns], before, after)


def _check_head(request: Request, head: list[Sketch], name: str) -> bool:
    """Refuse a shard that begins otherwise than it did. Say whether it was opened again to see."""
    shard, reads = request.shard, 0

    def again() -> list[Sketch]:
        nonlocal reads
        if shard.is_iterator or shard.follows_the_run():
            return []
        reads, start = reads + 1, Mark(generators=request.mark.generators)
        return _read_block(*_open(request, start), start, request).after.head or []

    if (leaf := changed_leaf(request.mark.head or [], head, again)) is not None:
        raise UsageError(
            f"The first items{leaf} of the stream {name!r} are not those that this run has read. "
            "Pass the data that it had, with its shards in the same order, or use a new "
            f"directory. To go on with this data, pass Run(allow_changes=[{name!r}])."
        )
    return reads > 0
