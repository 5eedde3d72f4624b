"""Reading a shard in blocks, so that a place in it can be stored without any sample."""

import contextlib
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.core import frameworks
from treadle.core.fingerprints import Sketch, changed_leaf
from treadle.core.generators import key_of
from treadle.core.seeds import Seeds
from treadle.data import order
from treadle.data.streaming import proof
from treadle.data.streaming.shard import Opened, Shard, private
from treadle.errors import UsageError, counted

Mark = dict[str, Any]
"""A place in a shard, never changed once it is made. docs/streams.md lists its fields."""

_HEAD = 4
_NEAR = 2
_MOST_COMPARED = 4096
_LEAST_REREAD, _MOST_REREAD = 256, 65536
_SECONDS_TO_REREAD = 0.5
_STATE = ("start", "state", "drawn")
_PROOF = ("head", "near", "length", "earlier")


@dataclass(frozen=True)
class Request:
    """One shard's part of an epoch, in blocks of `size` items."""

    shard: Shard
    epoch: int
    seeds: Seeds
    size: int
    shuffle: bool = False
    check_storable: Callable[[Any, str], None] | None = None
    name: str | None = None
    """What `allow_changes` calls the data. None if it may be other than the mark says."""
    label: str = "the shard"
    shared: Collection[str] = ()
    """The paths of its generators that an earlier shard has too."""
    batched: bool = False
    repeated: bool = False
    """Whether other processes must find the same items, even if the run is never saved."""
    compares_epochs: bool = False
    """Whether to keep the first items for the next epoch's mark."""
    earlier_seeds: Seeds | None = None
    """Those of the epoch before, if its first items are to be compared."""
    others: Sequence[Mark | None] = ()
    """The marks of all the stream's shards."""


@dataclass(frozen=True, slots=True)
class Block:
    """Items in the order they are used, and the place in the shard of each."""

    items: list[Any]
    places: list[int]
    mark: Mark
    """The place before the first item."""
    end: Mark | None
    """The place after the last one, if the shard has ended."""

    @property
    def stop(self) -> int:
        return int(self.mark["used"]) + len(self.items)


class ShardReader:
    """Hands out the items after a mark. `blocks` gives them, if they are read elsewhere."""

    def __init__(
        self, request: Request, mark: Mark | None, blocks: Generator[Block] | None = None
    ) -> None:
        self._blocks = blocks or read_blocks(request, mark or {})
        self._block = Block([], [], mark, mark) if mark and mark.get("ended") else None
        self._error: Exception | None = None
        self.used: int = (mark or {}).get("used", 0)

    def take(self, count: int) -> tuple[list[Any], list[int]]:
        """So many items, or fewer at the end, and their places."""
        items: list[Any] = []
        places: list[int] = []
        while len(items) < count and not self.ended:
            if self._error is not None:
                raise self._error
            block = self._current()
            first = self.used - block.mark["used"]
            taken = block.items[first : first + count - len(items)]
            items += taken
            places += block.places[first : first + len(taken)]
            self.used += len(taken)
        return items, places

    @property
    def ended(self) -> bool:
        block = self._current()
        return block.end is not None and self.used >= block.stop

    def mark(self) -> Mark:
        block = self._current()
        return block.end if block.end and self.ended else block.mark | {"used": self.used}

    def close(self) -> None:
        self._blocks.close()

    def _current(self) -> Block:
        """The block of the next item, which a mark needs for its proof. At the end, the last."""
        if self._block is None:
            self._block = next(self._blocks)
        elif not (self._block.end or self._error) and self.used >= self._block.stop:
            # The items are let go first, so that two shuffle buffers are never held at once.
            self._block = Block([], [], self._block.mark | {"near": []}, None)
            try:
                self._block = next(self._blocks)
            except Exception as error:
                self._error = error  # It waits for the step that needs those items.
        if self._block.end:
            self._blocks.close()
        return self._block


def next_epoch(mark: Mark | None) -> Mark | None:
    """The mark with which a shard that has ended begins the next epoch."""
    kept = ("generators", "begin", "rewinds", "earlier")
    return {name: mark[name] for name in kept if mark and name in mark} or None


def without_proof(mark: Mark | None) -> Mark | None:
    return mark and {name: value for name, value in mark.items() if name not in _PROOF}


def note_reading_forward(marks: Sequence[Mark | None], note: Callable[[str], None]) -> None:
    spans = [(m["used"] - m.get("start", 0), m["block"][0]) for m in marks if m and "block" in m]
    if behind := sum(span for span, block in spans if span >= block):
        note(
            f"Reading the stream forward, past {counted(behind, 'item')}. To resume at once, give "
            "its iterator state_dict and load_state_dict, and shuffle only with shuffle_buffer."
        )


def read_blocks(
    request: Request, mark: Mark, keep: Callable[[Any], Any] | None = None
) -> Generator[Block]:
    """The blocks from the one with the mark's next item. `keep` makes what is held of an item."""
    shard, token, proven = request.shard, object(), request.name is None
    keep = keep or (_itself if shard.is_plain else private)
    check = request.check_storable
    try:
        while True:
            shard.reader, used = token, mark.get("used", 0)
            with contextlib.closing(_Pass(request, mark)) as current:
                # If a validation reads the same object meanwhile, it is opened again at the mark.
                while shard.reader is token or not current.opened.shared:
                    block = current.read(keep, used)
                    if check is not None:
                        # At once, since the first save may be hours away.
                        for state in (current.at.get("state"), block.mark.get("begin")):
                            check(state, "The state of a stream's shard")
                        check = None
                    if current.at["used"] <= used and not block.end:
                        continue
                    if not proven:
                        comparison = _Comparison(request, mark)
                        comparison.make(block, current)
                        mark, proven = comparison.mark, comparison.mark is mark
                        if comparison.reopened:
                            break
                    mark, ended, blocks = current.at, block.end is not None, [block]
                    del block
                    yield blocks.pop()
                    if ended:
                        return
    finally:
        if shard.reader is token:
            shard.rewind()


def _itself(item: Any) -> Any:
    return item


class _Pass:
    """An open shard. `at` is its mark, which starts where the given one has a state."""

    def __init__(self, request: Request, mark: Mark) -> None:
        self._request, self._epoch = request, request.epoch
        self._carried = "used" not in mark and "begin" in mark
        start = mark.get("start", 0)
        # Items that are read again must come in the blocks, and so under the seeds, that they had.
        self._earlier_block = mark.get("block") if mark.get("used", 0) > start else None
        self.at = {name: v for name, v in mark.items() if name not in _PROOF} | {"used": start}
        self.head: list[Sketch] = [*mark.get("head", ())] if start else []
        self.passed: list[Sketch] | None = (
            [] if request.shard.is_iterator and "near" in mark else None
        )
        self._open()

    def _open(self) -> None:
        request, shard, at = self._request, self._request.shard, self.at
        if shard.first_state is not None and not (at["used"] or "state" in at):
            at.setdefault("begin", shard.first_state)
        self._states = shard.first_states | at.get("generators", {})
        request.seeds.apply("open", 0)
        with self._naming("opening"), frameworks.one_thread():
            shard.rewind(at.get("begin"))
            with shard.drawing(self._states):
                self.opened: Opened = shard.open(self._epoch, at.get("state"), rewind=False)
        self._states |= at.get("drawn", {})
        if self.opened.flaw and (request.check_storable or request.repeated):
            raise UsageError(
                f"A resumed run, or another process, would not find the same samples: "
                f"{request.label} {self.opened.flaw}."
            )

    def read(self, keep: Callable[[Any], Any], used: int = 0) -> Block:
        """The next block. If it ends before item `used`, its items are not fit for use."""
        request, shard, before = self._request, self._request.shard, self.at
        size, shuffle = self._earlier_block or (request.size, request.shuffle)
        first, earlier = before["used"], dict(self._states)
        items, near = self.take(first, size, keep if first + size > used else None, shuffle)
        if self._carried and not items:
            # It stays at its end until it is put back, as it will in every epoch.
            self._carried = False
            self.at = before | {"begin": shard.first_state, "rewinds": True}
            self._open()
            return self.read(keep)
        self._carried, stop, end = False, first + len(items), None
        before = before | {"block": [size, shuffle], "head": [*self.head]}
        if self.opened.ended:
            end = self.at = self._end(before, stop)
        else:
            self.at = self._after(before, stop, self._states != earlier)
        turns = range(len(items))
        if shuffle:
            turns = order.ranked(request.seeds.key("shuffle", first), len(items)).tolist()
            items = [items[turn] for turn in turns]
            before |= {"length": stop} if end else {}
        return Block(items, [first + turn for turn in turns], before | {"near": near}, end)

    def take(
        self, first: int, size: int, keep: Callable[[Any], Any] | None, shuffle: bool = False
    ) -> tuple[list[Any], list[Sketch]]:
        """Items, and sketches of the first. If shuffled, of the last: the order depends on all."""
        request, shard, passed = self._request, self._request.shard, self.passed
        items: list[Any] = []
        near: list[Sketch] = []
        last: deque[Any] = deque(maxlen=_NEAR if shuffle and keep else 0)
        request.seeds.apply("read", first)
        sketched = max(_HEAD - first, _NEAR if keep and not shuffle else 0)
        if passed is not None:
            sketched = max(sketched, _MOST_COMPARED - first)
        naming = self._naming(lambda: f"reading item {first + len(items):,} of")
        with naming, frameworks.one_thread(), shard.drawing(self._states):
            for item in self.opened.each(size):
                if len(items) < sketched:
                    near.append(proof.sketch_item(item))
                items.append(keep and keep(item))
                last.append(item)
                if request.shared and first + len(items) == 1:
                    self._part_from_other_shards()
        self.head += near[: _HEAD - first] if len(self.head) == first < _HEAD else []
        if passed is not None:
            passed += near
        if fresh := self.opened.fresh:
            document = proof.sketch_item({"document": fresh.pop()})
            near = [document] if "state" in self.at else near
        return items, [*map(proof.sketch_item, last)] or near[:_NEAR]

    def _part_from_other_shards(self) -> None:
        """Each draws from its own copy of a shared generator, which must not go on as theirs do."""
        request, shard = self._request, self._request.shard
        for path in request.shared:
            if (generator := shard.generators[path][1]).get() != shard.first_states[path]:
                generator.seed(request.seeds.derive("generator", 0) ^ key_of(generator.get()))

    def _after(self, before: Mark, stop: int, drew: bool) -> Mark:
        # In the first block it may also have drawn the epoch's order, which must be drawn again.
        state = None if drew and not before["used"] else self.opened.state()
        if state is None:
            return before | {"used": stop}
        self._earlier_block = None
        after = before | {"used": stop, "start": stop, "state": state}
        return after | {"drawn": dict(self._states)} if drew else after

    def _end(self, before: Mark, stop: int) -> Mark:
        shard, end = self._request.shard, {"used": stop, "ended": True}
        fields: Mark = {
            "generators": {k: v for k, v in self._states.items() if v != shard.first_states.get(k)},
            "rewinds": before.get("rewinds"),
        }
        if shard.carries and not before.get("rewinds"):
            fields["begin"] = shard.carried(self.opened)
        if self._request.compares_epochs:
            start = {name: before[name] for name in ("generators", "block") if name in before}
            fields |= {"head": self.head, "earlier": start | {"head": self.head}}
        return end | {name: value for name, value in fields.items() if value}

    def close(self) -> None:
        self._request.shard.release(self.opened)

    @contextlib.contextmanager
    def _naming(self, doing: str | Callable[[], str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            what = doing if isinstance(doing, str) else doing()
            error.add_note(
                f"It was raised in {what} {self._request.label}, in epoch {self._epoch}."
            )
            raise


def read_head(request: Request, mark: Mark) -> list[Sketch]:
    """Sketches of the first items of the mark's epoch, from an iterator of their own."""
    request.shard.reader = None
    with contextlib.closing(_Pass(request, _epoch_start(mark))) as current:
        while len(current.head) < _HEAD and not current.opened.ended:
            size, _ = mark.get("block") or (request.size, False)
            current.take(len(current.head), min(size, _HEAD), None)
        return current.head


def _epoch_start(mark: Mark) -> Mark:
    return {"used": 0} | {name: mark[name] for name in ("generators", "begin") if name in mark}


def changed_head(request: Request, mark: Mark, old: list[Sketch], new: list[Sketch]) -> bool:
    """Whether the shard begins with `new` and not `old` for a reason other than augmentation."""
    if request.shard.is_iterator:
        return changed_leaf(old, new, None) is not None and not proof.identifies(old, new)
    if _changed(request, mark, old, new, lambda: read_head(request, mark)) is not None:
        return True
    return not proof.identifies(old, new) and _is_reordered(request, mark)


def _changed(
    request: Request,
    mark: Mark,
    old: list[Sketch],
    new: list[Sketch],
    again: Callable[[], list[Sketch]],
) -> str | None:
    """A leaf that differs, and not through augmentation, however rare, or a clock."""
    if proof.identifies(old, new):
        # A coarse clock may have ticked among the old items, and stand still now.
        old = proof.without(new[0].keys() - proof.differences(new, new[1:]), old)
    if changed_leaf(old, new, again) is None:
        return None
    readings = (itertools.islice(_reread(request, mark), _LEAST_REREAD) for _ in range(2))
    noisy = proof.differences(*([*map(proof.sketch_item, each)] for each in readings))
    return changed_leaf(proof.without(noisy, old), new, lambda: new)


def _reread(request: Request, mark: Mark) -> Iterator[Any]:
    """The items of the mark's epoch, from an iterator of their own."""
    request.shard.reader = None
    with contextlib.closing(_Pass(request, _epoch_start(mark))) as current:
        for first in itertools.count(0, 64):
            yield from current.take(first, 64, private)[0]
            if current.opened.ended:
                return


def _is_reordered(request: Request, mark: Mark) -> bool:
    """The more samples are shuffled, the longer two readings must be to have some in common."""
    least = min(max(mark.get("used", 0) - mark.get("start", 0), _LEAST_REREAD), _MOST_COMPARED)
    seconds = _SECONDS_TO_REREAD / (
        sum(1 for each in request.others if each and "near" in each) or 1
    )
    most = _MOST_REREAD

    def read() -> Iterator[Any]:
        nonlocal most, seconds
        for count, item in enumerate(_reread(request, mark), 1):
            yield item
            if count == 1:
                deadline = time.monotonic() + seconds
            if count >= most or (count >= least and time.monotonic() > deadline):
                most = count
                break
        seconds = math.inf  # The other readings are as long as the first.

    return proof.reordered(read, batched=request.batched)


@dataclass
class _Comparison:
    """Refuses a shard that does not give the items which its mark has sketches of.

    Where only its state is at fault, `mark` becomes one from which it is read forward.
    """

    request: Request
    mark: Mark
    reopened: bool = False

    def make(self, block: Block, current: _Pass) -> None:
        passed, current.passed = current.passed, None
        mark, used = self.mark, self.mark.get("used", 0)
        if "earlier" in self.mark and (seeds := self.request.earlier_seeds):
            self._compare_epochs(self.mark["earlier"], seeds, current.head)
        # Packed items may all have come from the state, with no document read.
        head, read_nothing = current.head, len(mark.get("near", ())) != 1
        if current.opened.fresh is not None and read_nothing and {"state", "head"} <= mark.keys():
            self.reopened = not self.request.shard.is_iterator
            head = read_head(self.request, mark) if self.reopened else head
        pairs = {
            "head": (self.mark.get("head", []), head),
            "near": (self.mark.get("near", []), block.mark["near"]),
        }
        paths = {path for pair in pairs.values() for path in proof.differences(*pair)}
        length = block.end["used"] if block.end else math.inf
        if paths and length >= used:
            self._compare(pairs, paths, passed or [])
        elif not paths and mark.get("length", length) != length >= used:
            self._refuse_if("")  # The last buffer has another size, and so another order.
        if self.mark is mark and length < used + bool(mark.get("near")):
            raise UsageError(
                f"The stream is shorter than when the checkpoint was saved: {self.request.label} "
                f"ends within {counted(used, 'item')}. {self._advice()}"
            )

    def _compare(self, pairs: dict[str, Any], paths: set[str], passed: list[Sketch]) -> None:
        request, shard = self.request, self.request.shard
        (old, new), near = pairs["head"], pairs["near"]
        if self._swapped(old, new):
            self._refuse_if("")
        elif shard.is_plain:
            self._refuse_if(changed_leaf(old + near[0], new[: len(old)] + near[1], None))
        elif shard.follows_the_run():
            return
        elif shard.is_iterator:
            self._refuse_if("" if proof.turned_up(old + near[0], paths, passed) else None)
        else:
            self.reopened = True
            changed = functools.partial(_changed, request, self.mark)
            again = functools.partial(read_head, request, self.mark)
            self._refuse_if(changed(old, new, again))
            steady = proof.without(proof.differences(old, new), near[0])
            leaf = changed(steady, near[1], self._near_again)
            if leaf is not None and "state" in self.mark:
                self._refuse_if(changed(old, again(), again))
                self.mark = {k: v for k, v in self.mark.items() if k not in _STATE}
                return
            self._refuse_if(leaf)
            unproven = not (proof.identifies(old, new) and proof.identifies(*near))
            if unproven and _is_reordered(request, self.mark):
                raise UsageError(
                    f"The order of {request.label} differs each time it is read, so going on would "
                    "repeat some samples and lose others. Seed its shuffle from the epoch, or use "
                    "shuffle_buffer in its place. To go on all the same, pass "
                    f"Run(allow_changes=[{request.name!r}])."
                )

    def _swapped(self, old: list[Sketch], new: list[Sketch]) -> bool:
        """Whether it begins as another shard did, and not by chance."""
        request, shard = self.request, self.request.shard
        if old == new or not any(mark and mark.get("head") == new for mark in request.others):
            return False
        if not shard.is_plain and shard.follows_the_run():
            return len({*map(repr, new)}) == _HEAD
        if shard.is_iterator:
            return True
        self.reopened = True
        return all(read_head(request, self.mark) == new for _ in range(8))

    def _near_again(self) -> list[Sketch]:
        used = self.mark["used"]
        with contextlib.closing(_Pass(self.request, self.mark)) as current:
            while not (block := current.read(_itself, used)).end and current.at["used"] <= used:
                pass
        return [*block.mark["near"]]

    def _compare_epochs(self, earlier: Mark, seeds: Seeds, head: list[Sketch]) -> None:
        """Between epochs nothing is read again, unless the new one begins otherwise."""
        shard = self.request.shard
        if not proof.differences(earlier["head"], head):
            return
        if shard.is_iterator or shard.carries or shard.follows_the_run():
            return
        self.reopened = True
        request = replace(self.request, epoch=self.request.epoch - 1, seeds=seeds)

        def again() -> list[Sketch]:
            with contextlib.suppress(Exception):  # That epoch's data may be gone.
                return read_head(request, earlier)
            return []

        self._refuse_if(_changed(request, earlier, earlier["head"], again(), again))

    def _refuse_if(self, leaf: str | None) -> None:
        if leaf is not None:
            raise UsageError(
                f"The items{leaf} of the stream {self.request.name!r} are not those that this run "
                f"has read from {self.request.label}. {self._advice()}"
            )

    def _advice(self) -> str:
        return (
            "Pass the data that the run had, with its shards in the same order and any shuffle "
            "seeded, or use a new directory. To go on with this data, pass "
            f"Run(allow_changes=[{self.request.name!r}])."
        )
