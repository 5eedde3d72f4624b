"""Batches from iterators, which may be endless."""

import hashlib
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle import frameworks, trees
from treadle.arguments import whole_number
from treadle.core.fingerprints import Sketch, differing
from treadle.core.inventory import STREAM_COLLATE
from treadle.data.blocks import Mark, Request
from treadle.data.collate import collate as default_collate
from treadle.data.collate import samples_in
from treadle.data.interleaving import Interleaving, Taken, read_cursor
from treadle.data.opened import REUSE
from treadle.data.samples import Collate, checked_collate
from treadle.data.shard import shard_of
from treadle.data.sizes import Sizes
from treadle.data.source import Drawn, Position, Reading, Source, cut
from treadle.data.suppliers import Local, Remote
from treadle.errors import UsageError, counted
from treadle.learner import MicroBatch
from treadle.seeds import generators_kept


class Stream(Source):
    """Steps of `batch_size` samples, counted over all processes, from iterators.

    A shard is an iterable, or a function that gives one for each epoch, counted from 0. It may be
    endless. The shards take turns to give a micro-batch of `micro_batch_size`, or else a whole
    step, which is split evenly. What a shard gives last may be short, and an epoch ends when all
    have ended. `batch_size=None` says that each item is a batch, and a list has a value per epoch.

    A shard is shuffled in blocks of `shuffle_buffer` items. Validation reads the shards one after
    another, unshuffled. `collate` makes a batch from a list of samples. Up to `workers` processes
    read ahead, at most one for each shard.

    An iterable or iterator with `state_dict` and `load_state_dict` resumes at once. Any other is
    read forward. `set_epoch` is called where there is one. Every process reads every shard, and
    collates only its own micro-batches.
    """

    _drop_last = False

    def __init__(
        self,
        *shards: Any,
        batch_size: int | Sequence[int] | None,
        micro_batch_size: int | None = None,
        shuffle_buffer: int = 0,
        collate: Collate | None = None,
        workers: int = 0,
    ) -> None:
        if not shards:
            raise UsageError("A Stream needs a shard: write Stream(samples, batch_size=32).")
        self._sizes = Sizes(batch_size, micro_batch_size)
        self._batched = self._sizes.batched
        self._shuffle_buffer = whole_number("shuffle_buffer", shuffle_buffer, least=0)
        self._collate = checked_collate(collate)
        self._workers = whole_number("workers", workers, least=0)
        self._shards = [shard_of(shard) for shard in shards]
        # One shard gives the same samples however they are cut, so it gives a step at a time.
        self._per_turn = self._sizes.micro_batch if len(shards) > 1 else None
        self._parked: _Parked | None = None
        self._watch: _Watch | None = None

    def _read(self, start: Position, reading: Reading) -> Generator[Drawn]:
        steps = self._unpark(start, reading) or self._open(start, reading)
        waiting = False
        try:
            if not steps.has_more():
                raise self._nothing_at(start)
            compared = reading.processes == 1
            while step := steps.take():
                compared = compared or _check_same_everywhere(step)
                if self._watch is not None and not (reading.training or start.offset):
                    self._watch.note(step.cursor["shards"][0].get("head"))
                drawn = self._drawn(step, start, reading, steps)
                try:
                    yield drawn
                except GeneratorExit:
                    if reading.training and self._worth_parking(step):
                        waiting = steps.has_more()
                        after = drawn.after if waiting else None
                        self._parked = _Parked(steps, reading, after, (start, step))
                    raise
                start = drawn.after
        finally:
            if not waiting:
                steps.close()

    def _worth_parking(self, step: Taken) -> bool:
        """Workers are not left waiting if new ones could resume at once."""
        _, marks = read_cursor(step.cursor, len(self._shards))
        return not (self._workers and all(mark.stateful for mark in marks))

    def _unpark(self, start: Position, reading: Reading) -> Interleaving | None:
        if self._parked is None or not reading.training:
            return None
        parked, self._parked = self._parked, None
        return parked.resume(start, reading)

    def _open(self, start: Position, reading: Reading) -> Interleaving:
        turn, marks = read_cursor(start.cursor, len(self._shards))
        _note_reading_forward(marks, reading)
        size = self._sizes.step[start.epoch]
        sizes = [len(range(size)[part]) for part in cut(size, self._per_turn, 1)]
        buffer = self._shuffle_buffer if reading.training else 0
        # Unshuffled, every part ends where a block does, so a resume reads nothing twice.
        block = buffer or math.gcd(*sizes)
        check = reading.check_storable if reading.training else None
        name = None if reading.may_change else "data"
        if not reading.training and (watch := self._watch) is not None:
            name, marks = watch.name, [Mark(head=watch.expected()), *marks[1:]]
        requests, met = {}, set()
        for number, (shard, mark) in enumerate(zip(self._shards, marks, strict=True)):
            shared = [path for path, (identity, _) in shard.generators.items() if identity in met]
            met |= {identity for identity, _ in shard.generators.values()}
            if not mark.ended:
                shard.claim()
                seeds = reading.seeds.child(f"epoch {start.epoch}/shard {number}")
                requests[number] = Request(
                    shard, mark, start.epoch, seeds, block, bool(buffer), check, name, shared
                )
        supplier = Remote(requests, self._workers, size) if self._workers else Local(requests)
        drop_last = self._drop_last and reading.training
        return Interleaving(
            supplier, turn, marks, sizes, rotate=reading.training, drop_last=drop_last
        )

    def _nothing_at(self, position: Position) -> UsageError:
        if position.offset:
            return UsageError(
                f"The stream ends within {counted(position.offset, 'sample')}, and had more when "
                "the checkpoint was saved. Put the data back, or use a new directory."
            )
        what = "no whole batch, as drop_last asks," if self._drop_last else "nothing"
        return UsageError(
            f"The stream gave {what} for epoch {position.epoch}, counted from 0. "
            f"It is empty, or has been used up. {REUSE}"
        )

    def _cut(self, parts: list[list[Any]], reading: Reading) -> list[list[Any]]:
        if self._per_turn is not None:
            return parts
        (whole,) = parts
        return [whole[part] for part in cut(len(whole), self._sizes.micro_batch, reading.split)]

    def _drawn(self, step: Taken, start: Position, reading: Reading, steps: Interleaving) -> Drawn:
        last = not steps.has_more()
        parts, before = self._cut(step.parts, reading), start.micro_batches
        micro_batches = [
            self._micro_batch(parts[index], index, before + index, reading)
            for index in reading.share(len(parts), before)
        ]
        after = Position(start.epoch, start.offset + step.size, before + len(parts), step.cursor)
        if last:
            after = Position(start.epoch + 1, 0, after.micro_batches, steps.next_epoch())
        return Drawn(micro_batches, self._cut(step.indices, reading), after)

    def _micro_batch(self, items: list[Any], index: int, at: int, reading: Reading) -> MicroBatch:
        reading.seeds.apply("load", at)
        with frameworks.one_thread():
            if not self._batched:
                return MicroBatch((self._collate or default_collate)(items), len(items), index, at)
            batch = items[0] if self._collate is None else self._collate(items[0])
        return MicroBatch(batch, samples_in(batch), index, at)

    def _samples(self, start: Position, steps: int, reading: Reading) -> list[list[int]]:
        if any(shard.is_iterator for shard in self._shards):
            raise UsageError(f"Finding a step's samples would use up a shard's iterator. {REUSE}")
        if start.offset and start.cursor is None:
            raise UsageError(
                "This run took its stream over in mid-epoch, so it cannot read the steps that it "
                "has made again. It knows only those to come."
            )
        quiet = replace(reading, note=lambda text: None)
        with generators_kept():
            while True:
                with closing(self._open(start, quiet)) as found:
                    if not found.has_more():
                        raise self._nothing_at(start)
                    while step := found.take():
                        if not steps:
                            return self._cut(step.indices, reading)
                        steps -= 1
                start = Position(start.epoch + 1)

    def _adopt(self, position: Position, reading: Reading) -> Position:
        fits = position.cursor is not None and len(position.cursor["shards"]) == len(self._shards)
        at = replace(position, offset=0, cursor=None)
        if fits:
            marks = [mark | {"head": None} for mark in position.cursor["shards"]]
            at = replace(position, cursor=position.cursor | {"shards": marks})
        if not position.offset:
            return at
        if not fits:
            reading.note(f"Reading the stream forward, past {counted(position.offset, 'sample')}.")
        with generators_kept():
            steps = self._open(at, reading)
            while at.offset < position.offset and (step := steps.take()):
                at = replace(at, offset=at.offset + step.size, cursor=step.cursor)
            if not steps.has_more():
                steps.close()
                return Position(position.epoch + 1, 0, position.micro_batches)
        self._parked = _Parked(steps, reading, at, None)
        return at

    def _settings(self, position: Position, reading: Reading) -> dict[str, Any]:
        return {
            "data source": "Stream",
            "number of shards": len(self._shards),
            "batch_size": self._sizes.setting(),
            "micro_batch_size": self._per_turn,
            "shuffle_buffer": self._shuffle_buffer,
            "drop_last": self._drop_last,
        }

    def _micro_batching(self) -> int | None:
        return self._sizes.micro_batching()

    def _may_be_endless(self) -> bool:
        return not all(shard.sized for shard in self._shards)

    def _objects(self) -> dict[str, Any]:
        own = {f"shards[{n}]": shard.settable for n, shard in enumerate(self._shards[:64])}
        return {STREAM_COLLATE: self._collate, **own}

    def _shard_generators(self) -> dict[str, tuple[int, Any]]:
        return {
            f"[{number}]{path}": (identity, shard.first_states[path])
            for number, shard in enumerate(self._shards)
            for path, (identity, _) in shard.generators.items()
        }

    def _start_shards(self, states: Mapping[int, Any]) -> None:
        for shard in self._shards:
            for path, (identity, _) in shard.generators.items():
                shard.first_states[path] = states.get(identity, shard.first_states[path])

    def _watch_first_items(
        self, stored: dict[str, Any], name: str, on_change: Callable[[], None] | None
    ) -> None:
        self._watch = _Watch(stored, name, on_change)


@dataclass
class _Watch:
    """A validation stream's first items. Once they have varied within a launch, none are kept."""

    stored: dict[str, Any]
    name: str
    on_change: Callable[[], None] | None
    read: bool = False

    def expected(self) -> list[Sketch] | None:
        return None if self.read or self.on_change else self.stored.get(self.name) or None

    def note(self, head: list[Sketch] | None) -> None:
        old, new = self.stored.get(self.name), head or []
        changed = old == [] or any(map(differing, old or [], new))
        if changed and old and self.on_change is not None and not self.read:
            self.on_change()
            changed = False
        self.stored[self.name], self.read = [] if changed else new, True


@dataclass(frozen=True)
class _Parked:
    """A pass that waits between workloads, since opening an iterator again is slow or impossible.

    `position` is None once it has ended. `latest` is the step that it gave last, with that step's
    start. If the step failed, it is wanted again.
    """

    steps: Interleaving
    reading: Reading
    position: Position | None
    latest: tuple[Position, Taken] | None

    def resume(self, start: Position, reading: Reading) -> Interleaving | None:
        """The pass, if it can go on from `start`. If not, it is closed."""
        if reading is self.reading and start is self.position:
            return self.steps
        if reading is self.reading and self.latest and start is self.latest[0]:
            self.steps.put_back(self.latest[1])
            return self.steps
        self.steps.close()
        return None


def _note_reading_forward(marks: list[Mark], reading: Reading) -> None:
    if behind := sum(mark.used for mark in marks if not (mark.stateful or mark.ended)):
        reading.note(
            f"Reading the stream forward, past {counted(behind, 'item')}. To resume at once, give "
            "its iterator state_dict and load_state_dict, and shuffle only with shuffle_buffer."
        )


def _check_same_everywhere(step: Taken) -> bool:
    """Refuse a stream that splits itself by rank, of which a part would go unread."""
    values = [
        frameworks.to_numpy(leaf).tobytes() if frameworks.is_array(leaf) else repr(leaf).encode()
        for leaf in trees.leaves(step.parts)
        if frameworks.is_array(leaf) or isinstance(leaf, str | bytes | int | float | np.generic)
    ]
    if len(set(frameworks.group().gather(hashlib.sha256(b"".join(values)).digest()))) > 1:
        raise UsageError(
            "The stream gives different items on different processes. Every process must read "
            "the whole stream, so do not split it by rank: Treadle deals out the micro-batches."
        )
    return True
