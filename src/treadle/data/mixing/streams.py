"""The datasets of a mixture that can only be iterated."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.core import frameworks
from treadle.core.mutations import DeepFingerprint
from treadle.core.seeds import Seeds
from treadle.core.walk import is_run
from treadle.data.source import ReadContext
from treadle.data.streaming.blocks import ShardRequest, next_epoch, note_rereading
from treadle.data.streaming.readers import ShardReader, read_blocks
from treadle.data.streaming.shard import Shard, shared_generators
from treadle.data.streaming.verify import changed_head, differences
from treadle.data.workers import PREFETCH, Future, Workers
from treadle.errors import UsageError

_BLOCK = 16
"""Items that are read under one seed. It is part of the stored format."""


class StreamItem(NamedTuple):
    """A sample, and the place in its stream after it."""

    sample: Any
    epoch: int
    mark: Any


class MixedStreams:
    """Reads each stream from its place in `cursor` on, epoch after epoch.

    Items are kept until the run has passed them, so a step can be planned ahead, or again.
    """

    def __init__(
        self,
        shards: Mapping[str, Shard],
        cursor: Mapping[str, Any],
        context: ReadContext,
        workers: int,
        changed: Collection[str],
    ) -> None:
        """Those that the script has `changed` stay on this process, which sees its changes."""
        self.context, self._shards = context, shards
        self._first = {name: cursor[name]["used"] for name in shards}
        self._held: dict[str, deque[StreamItem]] = {name: deque() for name in shards}
        self._errors: dict[str, Exception] = {}
        self._uncompared = [*shards] if context.processes > 1 else []
        note_rereading([cursor[name]["mark"] for name in shards], context.note)
        request = functools.partial(
            ShardRequest,
            check_storable=context.check_storable,
            name=None if context.may_change else "data",
            repeated=context.processes > 1,
        )
        self._read = _BlockReader(shards, cursor, context.seeds, request)
        forking = [name for name, shard in shards.items() if workers and shard.forks]
        forking = [
            name for name in forking if not (name in changed or _depends_on_run(shards[name]))
        ]
        # An iterator that a worker has begun cannot be taken back.
        self._fingerprints = {
            n: _fingerprint(shards[n]) for n in forking if not shards[n].is_iterator
        }
        count = min(workers, len(forking))
        self._worker = {name: place % count for place, name in enumerate(forking)}
        self._asked: dict[str, deque[Future]] = {name: deque() for name in forking}
        for shard in shards.values():
            shard.claim()
        self._workers = Workers(count, self._read) if count else None

    def changed(self, *, thoroughly: bool) -> set[str]:
        """The streams that the script has changed since a worker got its copy."""
        return {
            name
            for name, old in self._fingerprints.items()
            if self._shards[name].was_set()
            or (thoroughly and old.changed(_fingerprint(self._shards[name])))
        }

    def go_to(self, cursor: Mapping[str, Any]) -> bool:
        """Drop the items before a cursor. Say whether it lay among those that are held."""
        for name, held in self._held.items():
            if not 0 <= (passed := cursor[name]["used"] - self._first[name]) <= len(held):
                return False
            self._first[name] += passed
            for _ in range(passed):
                held.popleft()
        return True

    def items(self, name: str, used: int, count: int) -> list[StreamItem]:
        held, start = self._held[name], used - self._first[name]
        while len(held) < start + count:
            if name in self._errors:
                raise self._errors[name]
            try:
                held += self._next_block(name, start + count - len(held))
            except Exception as error:
                self._errors[name] = error
        return [*itertools.islice(held, start, start + count)]

    def check_same_everywhere(self, cursor: Mapping[str, Any]) -> None:
        """Refuse a stream that splits itself by rank, of which most would go unread."""
        for name in [name for name in self._uncompared if "head" in (cursor[name]["mark"] or ())]:
            self._uncompared.remove(name)
            group, mark = frameworks.group(), cursor[name]["mark"]
            heads = group.gather(mark["head"])[0], mark["head"]
            request = self._read.request_of(name, cursor[name]["epoch"])
            differs = bool(differences(*heads)) and changed_head(request, mark, *heads)
            if True in (everyone := group.gather(differs)):
                raise UsageError(
                    f"The dataset {name!r} gives different items on processes 0 and "
                    f"{everyone.index(True)}. Give every process all of it, with any shuffle "
                    "seeded, and do not split it by rank: Treadle deals out the micro-batches."
                )

    def _next_block(self, name: str, missing: int) -> Any:
        if self._workers is None or name not in self._worker:
            return self._read(name)
        asked = self._asked[name]
        while len(asked) <= missing // _BLOCK + PREFETCH:
            asked.append(self._workers.submit(self._worker[name], name))
        return asked.popleft().result()

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
        for blocks in self._read.opened.values():
            blocks.close()


@dataclass
class _BlockReader:
    """A function from a stream's name to its next items, on this process or in a worker."""

    shards: Mapping[str, Shard]
    cursor: Mapping[str, Any]
    seeds: Seeds
    request: Callable[..., ShardRequest]
    opened: dict[str, Generator[list[StreamItem]]] = field(default_factory=dict)

    def __call__(self, name: str) -> list[StreamItem]:
        if name not in self.opened:
            self.opened[name] = self._blocks(name)
        return next(self.opened[name], [])

    def request_of(self, name: str, epoch: int) -> ShardRequest:
        seeds = self.seeds.child(f"epoch {epoch}/mix {name}")
        shard, label = self.shards[name], f"the dataset {name!r}"
        shared = dict(zip(self.shards, shared_generators(self.shards.values()), strict=True))[name]
        return self.request(shard, epoch, seeds, _BLOCK, label=label, shared=shared)

    def _blocks(self, name: str) -> Generator[list[StreamItem]]:
        shard, mark = self.shards[name], self.cursor[name]["mark"]
        begun = self.cursor[name]["used"] > 0
        for epoch in itertools.count(self.cursor[name]["epoch"]):
            blocks = read_blocks(self.request_of(name, epoch), mark or {})
            with closing(ShardReader(mark, blocks)) as reader:
                while block := [*itertools.islice(_items(reader, epoch), _BLOCK)]:
                    begun = True
                    yield block
                mark = next_epoch(reader.mark())
            if not begun:
                raise UsageError(
                    f"A Mix draws without end, and {name!r} gave nothing for its epoch {epoch}, "
                    "counted from 0. Give it samples, or the weight 0."
                )
            begun = False
            shard.claim()


def _fingerprint(shard: Shard) -> DeepFingerprint:
    return DeepFingerprint({"": next(shard.parts()).value})


def _depends_on_run(shard: Shard) -> bool:
    return shard.was_set() or any(is_run(each.value) for each in shard.parts())


def _items(reader: ShardReader, epoch: int) -> Generator[StreamItem]:
    while samples := reader.take(1)[0]:
        yield StreamItem(samples[0], epoch, reader.mark())
