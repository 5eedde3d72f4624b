"""Refusing a stream that gives other items than a bookmark has sketches of.

Random augmentation is no difference, so most of this tells it from other data or another order.
"""

import contextlib
import functools
import hashlib
import itertools
import math
import re
import time
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.core import frameworks, trees
from treadle.core.fingerprints import Sketch, changed_leaf, differing
from treadle.core.seeds import Seeds
from treadle.core.walk import SCALARS
from treadle.data.streaming.blocks import (
    HEAD_ITEMS,
    MOST_COMPARED,
    Bookmark,
    ShardBlock,
    ShardPass,
    ShardRequest,
    sketch_item,
)
from treadle.data.streaming.shard import Shard, copy_item
from treadle.errors import UsageError, counted

_LEAST_REREAD, _MOST_REREAD = 256, 65536
_SECONDS_TO_REREAD = 0.5
_STATE = ("start", "state", "drawn")
_ASKS_FOR_RANK = re.compile(r"get_rank|\bRANK|_RANK|PROCID|process_index|split_by_node")


@dataclass
class ShardVerifier:
    """Refuses a shard that does not give the items which its mark has sketches of.

    Where only its state is at fault, `mark` becomes one from which it is read forward.
    """

    request: ShardRequest
    mark: Bookmark
    reopened: bool = False

    def check(self, block: ShardBlock, current: ShardPass) -> None:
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
        paths = {path for pair in pairs.values() for path in differences(*pair)}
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
        elif shard.depends_on_run():
            return
        elif shard.is_iterator:
            self._refuse_if("" if _turned_up(old + near[0], paths, passed) else None)
        else:
            self.reopened = True
            changed = functools.partial(_changed, request, self.mark)
            again = functools.partial(read_head, request, self.mark)
            self._refuse_if(changed(old, new, again))
            steady = _without(differences(old, new), near[0])
            leaf = changed(steady, near[1], self._near_again)
            if leaf is not None and "state" in self.mark:
                self._refuse_if(changed(old, again(), again))
                self.mark = {k: v for k, v in self.mark.items() if k not in _STATE}
                return
            self._refuse_if(leaf)
            unproven = not (_identifies(old, new) and _identifies(*near))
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
        if not shard.is_plain and shard.depends_on_run():
            return len({*map(repr, new)}) == HEAD_ITEMS
        if shard.is_iterator:
            return True
        self.reopened = True
        return all(read_head(request, self.mark) == new for _ in range(8))

    def _near_again(self) -> list[Sketch]:
        used = self.mark["used"]
        with contextlib.closing(ShardPass(self.request, self.mark)) as current:
            while (
                not (block := current.read(lambda item: item, used)).end
                and current.at["used"] <= used
            ):
                pass
        return [*block.mark["near"]]

    def _compare_epochs(self, earlier: Bookmark, seeds: Seeds, head: list[Sketch]) -> None:
        """Between epochs nothing is read again, unless the new one begins otherwise."""
        shard = self.request.shard
        if not differences(earlier["head"], head):
            return
        if shard.is_iterator or shard.carries or shard.depends_on_run():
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


def read_head(request: ShardRequest, mark: Bookmark) -> list[Sketch]:
    """Sketches of the first items of the mark's epoch, from an iterator of their own."""
    with _from_the_start(request, mark) as current:
        while len(current.head) < HEAD_ITEMS and not current.opened.ended:
            size, _ = mark.get("block") or (request.size, False)
            current.take(len(current.head), min(size, HEAD_ITEMS), None)
        return current.head


def _from_the_start(request: ShardRequest, mark: Bookmark) -> contextlib.closing[ShardPass]:
    request.shard.usage.reader = None
    start = {name: mark[name] for name in ("generators", "begin") if name in mark}
    return contextlib.closing(ShardPass(request, {"used": 0} | start))


def changed_head(
    request: ShardRequest, mark: Bookmark, old: list[Sketch], new: list[Sketch]
) -> bool:
    """Whether the shard begins with `new` and not `old` for a reason other than augmentation."""
    if request.shard.is_iterator:
        return changed_leaf(old, new, None) is not None and not _identifies(old, new)
    if _changed(request, mark, old, new, lambda: read_head(request, mark)) is not None:
        return True
    return not _identifies(old, new) and _is_reordered(request, mark)


def _changed(
    request: ShardRequest,
    mark: Bookmark,
    old: list[Sketch],
    new: list[Sketch],
    again: Callable[[], list[Sketch]],
) -> str | None:
    """A leaf that differs, and not through augmentation, however rare, or a clock."""
    if _identifies(old, new):
        # A coarse clock may have ticked among the old items, and stand still now.
        old = _without(new[0].keys() - differences(new, new[1:]), old)
    if changed_leaf(old, new, again) is None:
        return None
    readings = (itertools.islice(_reread(request, mark), _LEAST_REREAD) for _ in range(2))
    noisy = differences(*([*map(sketch_item, each)] for each in readings))
    return changed_leaf(_without(noisy, old), new, lambda: new)


def _reread(request: ShardRequest, mark: Bookmark) -> Iterator[Any]:
    """The items of the mark's epoch, from an iterator of their own."""
    with _from_the_start(request, mark) as current:
        for first in itertools.count(0, 64):
            yield from current.take(first, 64, copy_item)[0]
            if current.opened.ended:
                return


def _is_reordered(request: ShardRequest, mark: Bookmark) -> bool:
    """The more samples are shuffled, the longer two readings must be to have some in common."""
    least = min(max(mark.get("used", 0) - mark.get("start", 0), _LEAST_REREAD), MOST_COMPARED)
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

    return _samples_moved(read, batched=request.batched)


def differences(old: Sequence[Sketch], new: Sequence[Sketch]) -> set[str]:
    return {path for pair in zip(old, new, strict=False) for path in differing(*pair)}


def _without(paths: Container[str], items: Sequence[Sketch]) -> list[Sketch]:
    return [{path: leaf for path, leaf in each.items() if path not in paths} for each in items]


def _identifies(old: Sequence[Sketch], new: Sequence[Sketch]) -> bool:
    """Whether some leaf, such as a label, varies from item to item and is as it was."""
    return bool(differences(old, old[1:]) - differences(old, new))


def _samples_moved(read: Callable[[], Iterable[Any]], *, batched: bool) -> bool:
    """Whether two readings give the same samples at other places."""
    first = _by_leaf(read(), batched)
    # A few files can come in the same order twice.
    others = (_by_leaf(read(), batched) for _ in range(8))
    second = next((each for each in others if each != first), first)
    # An endless shard repeats itself in the end, so shorter stretches are compared too.
    return any(
        _moved(old[: 4**power], second[leaf][: 4**power])
        for leaf, old in first.items()
        for power in range(4, max(5, len(old).bit_length() // 2 + 2))
    )


def _moved(old: list[int], new: list[int]) -> bool:
    """Values drawn at random meet too, but then as often within one reading as across the two."""
    if sorted(old) == sorted(new):
        return old != new and len({*old}) >= 6
    twice = {value for value, count in Counter(old + new).items() if count == 2}
    across = twice & {*old} & {*new}
    # Neighbours that stay together, such as a document's parts, were drawn as one.
    kept = {b for _, b in {*itertools.pairwise(old)} & {*itertools.pairwise(new)}}
    kept |= {a for a, b in zip(old, new, strict=False) if a == b}
    return len(across - kept) >= 20 + 4 * len(twice - across)


def _by_leaf(items: Iterable[Any], batched: bool) -> dict[int, list[int]]:
    found: dict[int, list[int]] = defaultdict(list)
    for item in items:
        for number, leaf in enumerate(trees.leaves(item)):
            if isinstance(leaf, SCALARS):
                found[number].append(hash(leaf))
            elif frameworks.is_array(leaf):
                with contextlib.suppress(TypeError, RuntimeError, ValueError):
                    array = frameworks.to_numpy(leaf)
                    rows = array if batched and array.ndim else [array]
                    found[number] += [hash(np.asarray(row).tobytes()) for row in rows]
    return found


def _turned_up(old: Sequence[Sketch], paths: Iterable[str], passed: Sequence[Sketch]) -> bool:
    """Whether items that were stored came at other places, among values that never repeat."""
    for path in paths if len(passed) >= 16 else ():
        counts = Counter(repr(each.get(path)) for each in passed)
        found = len({repr(each[path]) for each in old if path in each} & counts.keys())
        if len(counts) == len(passed) and found >= (2 if len(passed) >= 64 else 3):
            return True
    return False


def outline(shard: Shard) -> str | None:
    """A digest of what a shard was made from. None if that is hidden, or it asks for the rank."""
    if shard.is_iterator:
        return None
    digest = hashlib.sha256()
    for each in itertools.islice(shard.parts(), 512):
        if isinstance(each.value, types.FunctionType):
            code = each.value.__code__
            texts = [code.co_name, *code.co_names, *(c for c in code.co_consts if type(c) is str)]
            if any(_ASKS_FOR_RANK.search(text) for text in texts if " " not in text):
                return None
        elif isinstance(each.value, (*SCALARS, range)):
            digest.update(ascii(each.value).encode()[-256:])
        elif frameworks.is_array(each.value):
            digest.update(repr(sketch_item(each.value)).encode())
    return digest.hexdigest()[:8]
