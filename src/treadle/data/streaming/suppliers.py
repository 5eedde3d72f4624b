"""Where a stream's shards are read and its items collated: on the loop's thread, or in workers.

A micro-batch mixes shards that different workers read. So the loop's process deals out only
handles, and large items wait in memory that all the workers share.
"""

import functools
import io
import itertools
import mmap
import os
import pickle
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.core import frameworks
from treadle.core.seeds import Seeds
from treadle.data.collate import collate as default_collate
from treadle.data.counting import collated, ready_made
from treadle.data.samples import Collate
from treadle.data.streaming.blocks import Block, Mark, Request, read_blocks
from treadle.data.transport import ByValue
from treadle.data.workers import PREFETCH, Workers, seen_as_worker

Loaded = tuple[Any, int]
"""A batch and its number of samples."""

_LEAST_SPOOLED_BYTES = 1 << 11
_SMALL_ITEMS_AT_ONCE = 64
"""Items that are too small to spool cost less than the message that brings them."""


@dataclass(frozen=True)
class Job:
    """A pass over some shards, by their numbers, and the way to make batches of their items."""

    requests: Mapping[int, Request]
    marks: Sequence[Mark | None]
    collate: Collate | None
    batched: bool
    seeds: Seeds

    def blocks(self, shard: int, keep: Callable[[Any], Any] | None = None) -> Generator[Block]:
        return read_blocks(self.requests[shard], self.marks[shard] or {}, keep)

    def load(self, items: list[Any], at: int) -> Loaded:
        self.seeds.apply("load", at)
        with frameworks.one_thread():
            if not self.batched:
                return collated(self.collate or default_collate, items)
            return ready_made(items[0] if self.collate is None else self.collate(items[0]))


class Local:
    """Does each thing when its result is needed."""

    ahead = 0
    """How many steps to deal out before they are needed."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def blocks(self, shard: int) -> Generator[Block]:
        return self._job.blocks(shard)

    def load(self, items: list[Any], at: int, done: int | None) -> Callable[[], Loaded]:
        """`done` is what `run.step` will be when the batch is needed, in training."""
        return lambda: self._job.load([*items], at)

    def call(self, shard: int, fn: Callable[..., Any], *arguments: Any) -> Any:
        """`fn(request, mark, *arguments)`, where the shard is read."""
        return fn(self._job.requests[shard], self._job.marks[shard] or {}, *arguments)

    def release(self, items: Iterable[Any]) -> None:
        """These will not be loaded again."""

    def close(self) -> None:
        pass


@dataclass
class _Answer:
    worker: int
    outcome: list[Any] = field(default_factory=list)


class Remote(Local):
    """Reads about `items` of each open shard at a time. `queues` has each reader's shards."""

    def __init__(self, job: Job, workers: int, items: int, queues: Sequence[Sequence[int]]) -> None:
        super().__init__(job)
        self.ahead = PREFETCH * workers
        self._items = items
        self._spool = _Spool(workers)
        self._workers = Workers(workers, _Worker(job, self._spool))
        self._asked: list[deque[_Answer]] = [deque() for _ in range(workers)]
        self._freed: list[list[tuple[int, int]]] = [[] for _ in range(workers)]
        self._readers, self._loaders = (itertools.cycle(range(workers)) for _ in range(2))
        self._owners: dict[int, int] = defaultdict(self._readers.__next__)
        self._coming: dict[int, deque[_Answer]] = {}
        self._later = {shard: rest for each in queues for rest in [iter(each)] for shard in each}

    def blocks(self, shard: int) -> Generator[Block]:
        self._begin(shard)
        return self._blocks(shard)

    def _begin(self, shard: int) -> None:
        if shard not in self._coming:
            # One shuffle buffer ahead is many steps, and much memory.
            depth = 1 if self._job.requests[shard].size > PREFETCH * self._items else PREFETCH
            self._coming[shard] = deque(self._ask_to_read(shard, self._items) for _ in range(depth))

    def _ask_to_read(self, shard: int, items: int) -> _Answer:
        worker, count = self._owners[shard], -(-items // self._job.requests[shard].size)
        freed, self._freed[worker] = self._freed[worker], []
        return self._ask(worker, "read", worker, shard, count, freed)

    def _blocks(self, shard: int) -> Generator[Block]:
        coming, items = self._coming[shard], self._items
        while True:
            blocks = self._wait(coming.popleft())
            if not blocks[-1].end:
                small = type(blocks[-1].items[-1]) is bytes and len(self._job.requests) > 1
                if small and items < _SMALL_ITEMS_AT_ONCE:
                    items *= 2
                coming.append(self._ask_to_read(shard, items))
            else:
                # Its file is closed, so the shard that will take its place can begin.
                waiting = (each for each in self._later.get(shard, ()) if each not in self._coming)
                for each in itertools.islice(waiting, 1):
                    self._begin(each)
            while blocks:
                yield blocks.pop(0)

    def load(self, items: list[Any], at: int, done: int | None) -> Callable[[], Loaded]:
        answer = self._ask(next(self._loaders), "load", items, at, done=done)
        return functools.partial(self._wait, answer)

    def call(self, shard: int, fn: Callable[..., Any], *arguments: Any) -> Any:
        return self._wait(self._ask(self._owners[shard], "call", shard, fn, *arguments))

    def release(self, items: Iterable[Any]) -> None:
        for item in items:
            if type(item) is _Spooled:
                self._freed[item.worker].append((item.room, item.start))

    def close(self) -> None:
        self._workers.close()
        self._spool.close()

    def _ask(self, worker: int, *task: Any, done: int | None = None) -> _Answer:
        self._workers.submit(worker, task, done)
        self._asked[worker].append(answer := _Answer(worker))
        return answer

    def _wait(self, answer: _Answer) -> Any:
        # A worker answers in order, so other answers, and their errors, may come first.
        while not answer.outcome:
            outcome: list[Any]
            try:
                outcome = [self._workers.result(answer.worker), None]
            except Exception as raised:
                outcome = [None, raised]
            self._asked[answer.worker].popleft().outcome = outcome
        (value, error), answer.outcome = answer.outcome, []
        if error is not None:
            raise error
        return value


class _Worker:
    """Does the tasks that `Remote` names."""

    def __init__(self, job: Job, spool: "_Spool") -> None:
        self._job, self._spool = job, spool
        self._open: dict[int, Generator[Block]] = {}

    def __call__(self, task: tuple[Any, ...]) -> Any:
        return getattr(self, task[0])(*task[1:])

    def read(self, worker: int, shard: int, count: int, freed: list[Any]) -> list[Block]:
        self._spool.free(freed)
        if shard not in self._open:
            self._open[shard] = self._job.blocks(shard, functools.partial(self._spool.put, worker))
        blocks = [*itertools.islice(self._open[shard], count)]
        if blocks and blocks[-1].end:
            self._open[shard].close()
        return blocks

    def load(self, handles: list[Any], at: int) -> Loaded:
        # The script's own collate may hold on to an item after its memory has been filled again.
        copy = not getattr(self._job.collate, "__module__", "torch.").startswith("torch.")
        items = [self._spool.get(each, copy) for each in handles]
        with seen_as_worker(0, 1, self._job.seeds.derive("load", at), None):
            return self._job.load(items, at)

    def call(self, shard: int, fn: Callable[..., Any], *arguments: Any) -> Any:
        return Local(self._job).call(shard, fn, *arguments)


class _Spooled(NamedTuple):
    """Where a pickled item waits. `sizes` are those of the pickle and of its arrays."""

    worker: int
    start: int
    room: int
    sizes: list[int]


class _Spool:
    """A file in memory for each worker, which the others inherit. Without a fork there are none."""

    def __init__(self, workers: int) -> None:
        count = workers if sys.platform == "linux" else 0
        self._files = [os.memfd_create("treadle-items") for _ in range(count)]
        self._maps: dict[int, memoryview] = {}
        self._free: dict[int, list[int]] = defaultdict(list)
        self._end = 0
        self.close = weakref.finalize(self, _close_all, self._files)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Spool, (0,)

    def put(self, worker: int, item: Any) -> bytes | _Spooled:
        file, buffers = io.BytesIO(), []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if not self._files or buffer.raw().nbytes < _LEAST_SPOOLED_BYTES:
                return True
            buffers.append(buffer.raw())
            return False

        ByValue(file, 5, buffer_callback=stays_inside).dump(item)
        if not buffers and (not self._files or file.tell() < _LEAST_SPOOLED_BYTES):
            return file.getvalue()
        parts = [file.getbuffer(), *buffers]
        starts = _starts([part.nbytes for part in parts])
        # Rooms come in powers of two, to be used again. Pages that are never written cost nothing.
        room = 1 << (starts[-1] - 1).bit_length()
        if not self._free[room]:
            self._free[room].append(self._end)
            self._end += room
            if self._end > os.fstat(self._files[worker]).st_size:
                os.ftruncate(self._files[worker], 2 * self._end)
        spooled = _Spooled(worker, self._free[room].pop(), room, [part.nbytes for part in parts])
        for view, part in zip(self._views(spooled), parts, strict=True):
            view[:] = part
        return spooled

    def get(self, handle: bytes | _Spooled, copy: bool) -> Any:
        if isinstance(handle, bytes):
            return pickle.loads(handle)
        pickled, *buffers = self._views(handle)
        return pickle.loads(pickled, buffers=map(bytearray, buffers) if copy else buffers)

    def free(self, rooms: Iterable[tuple[int, int]]) -> None:
        for room, start in rooms:
            self._free[room].append(start)

    def _views(self, item: _Spooled) -> list[memoryview]:
        if len(self._maps.get(item.worker, b"")) < item.start + item.room:
            self._maps[item.worker] = memoryview(mmap.mmap(self._files[item.worker], 0))
        memory = self._maps[item.worker][item.start :]
        return [memory[at : at + n] for at, n in zip(_starts(item.sizes), item.sizes, strict=False)]


def _starts(sizes: list[int]) -> list[int]:
    return [0, *itertools.accumulate(size + -size % 64 for size in sizes)]


def _close_all(files: list[int]) -> None:
    for each in files:
        os.close(each)
