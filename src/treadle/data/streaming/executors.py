"""Where a stream's shards are read and its items collated: on the loop's thread, or in workers.

A micro-batch mixes shards that different workers read. So the loop's process deals out only
handles, and large items wait in memory that all the workers share.
"""

import functools
import itertools
import math
import mmap
import os
import pickle
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.core import frameworks
from treadle.core.seeds import Seeds
from treadle.data.collate import collate as default_collate
from treadle.data.counting import collated, ready_made
from treadle.data.samples import Collate
from treadle.data.streaming.blocks import Bookmark, ShardBlock, ShardRequest
from treadle.data.streaming.readers import read_blocks
from treadle.data.transport import lay_out, memory_file, pickle_apart
from treadle.data.workers import PREFETCH, Future, Workers, seen_as_worker

CountedBatch = tuple[Any, int]
"""A batch and its number of samples."""

_LEAST_SHARED_BYTES = 1 << 11
_SMALL_ITEMS_AT_ONCE = 64
"""Items that are too small for shared memory cost less than the message that brings them."""


@dataclass(frozen=True)
class LocalExecutor:
    """Reads shards, by their numbers, and makes batches, each when its result is needed."""

    requests: Mapping[int, ShardRequest]
    marks: Sequence[Bookmark | None]
    collate: Collate | None
    batched: bool
    seeds: Seeds
    ahead: int = 0
    """How many steps to deal out before they are needed."""

    def blocks(self, shard: int, keep: Callable[[Any], Any] | None = None) -> Generator[ShardBlock]:
        return read_blocks(self.requests[shard], self.marks[shard] or {}, keep)

    def make_batch(self, items: list[Any], at: int) -> CountedBatch:
        self.seeds.apply("load", at)
        with frameworks.one_thread():
            if not self.batched:
                return collated(self.collate or default_collate, items)
            return ready_made(items[0] if self.collate is None else self.collate(items[0]))

    def load(self, items: list[Any], at: int, done: int | None) -> Callable[[], CountedBatch]:
        """`done` is what `run.step` will be when the batch is needed, in training."""
        return lambda: self.make_batch([*items], at)

    def call(self, shard: int, fn: Callable[..., Any], *arguments: Any) -> Any:
        """`fn(request, mark, *arguments)`, where the shard is read."""
        return fn(self.requests[shard], self.marks[shard] or {}, *arguments)

    def release(self, items: Iterable[Any]) -> None:
        """These will not be loaded again."""

    def close(self) -> None:
        pass


class WorkerExecutor:
    """Has workers do what `local` would, and read about `items` of each open shard at a time.

    `queues` has each reader's shards that are not open yet.
    """

    def __init__(
        self, local: LocalExecutor, workers: int, items: int, queues: list[list[int]]
    ) -> None:
        self.marks, self._requests = local.marks, local.requests
        self.ahead = PREFETCH * workers
        self._items = items
        self._shared = _SharedItems(workers)
        self._workers = Workers(workers, _TaskRunner(local, self._shared))
        self._freed: list[list[tuple[int, int]]] = [[] for _ in range(workers)]
        self._readers, self._loaders = (itertools.cycle(range(workers)) for _ in range(2))
        self._owners: dict[int, int] = defaultdict(self._readers.__next__)
        self._reads: dict[int, deque[Future]] = {}
        self._later = {shard: rest for each in queues for rest in [iter(each)] for shard in each}

    def blocks(self, shard: int) -> Generator[ShardBlock]:
        self._begin(shard)
        return self._blocks(shard)

    def _begin(self, shard: int) -> None:
        if shard not in self._reads:
            # One shuffle buffer ahead is many steps, and much memory.
            depth = 1 if self._requests[shard].size > PREFETCH * self._items else PREFETCH
            self._reads[shard] = deque(self._ask_to_read(shard, self._items) for _ in range(depth))

    def _ask_to_read(self, shard: int, items: int) -> Future:
        worker, count = self._owners[shard], -(-items // self._requests[shard].size)
        freed, self._freed[worker] = self._freed[worker], []
        return self._workers.submit(worker, ("read", worker, shard, count, freed))

    def _blocks(self, shard: int) -> Generator[ShardBlock]:
        reads, items = self._reads[shard], self._items
        while True:
            blocks = reads.popleft().result()
            if not blocks[-1].end:
                small = type(blocks[-1].items[-1]) is bytes and len(self._requests) > 1
                if small and items < _SMALL_ITEMS_AT_ONCE:
                    items *= 2
                reads.append(self._ask_to_read(shard, items))
            else:
                # Its file is closed, so the shard that will take its place can begin.
                waiting = (each for each in self._later.get(shard, ()) if each not in self._reads)
                self._begin(next(waiting, shard))
            while blocks:
                yield blocks.pop(0)

    def load(self, items: list[Any], at: int, done: int | None) -> Callable[[], CountedBatch]:
        return self._workers.submit(next(self._loaders), ("load", items, at), done)

    def call(self, shard: int, fn: Callable[..., Any], *arguments: Any) -> Any:
        return self._workers.submit(self._owners[shard], ("call", shard, fn, *arguments)).result()

    def release(self, items: Iterable[Any]) -> None:
        for item in items:
            if type(item) is _ItemHandle:
                self._freed[item.worker].append((item.room, item.start))

    def close(self) -> None:
        self._workers.close()
        self._shared.close()


class _TaskRunner:
    """Does the tasks that `WorkerExecutor` names."""

    def __init__(self, local: LocalExecutor, shared: "_SharedItems") -> None:
        self._local, self._shared = local, shared
        self._open: dict[int, Generator[ShardBlock]] = {}

    def __call__(self, task: tuple[Any, ...]) -> Any:
        return getattr(self, task[0])(*task[1:])

    def read(self, worker: int, shard: int, count: int, freed: list[Any]) -> list[ShardBlock]:
        self._shared.free(freed)
        if shard not in self._open:
            self._open[shard] = self._local.blocks(
                shard, functools.partial(self._shared.put, worker)
            )
        blocks = [*itertools.islice(self._open[shard], count)]
        if blocks and blocks[-1].end:
            self._open[shard].close()
        return blocks

    def load(self, handles: list[Any], at: int) -> CountedBatch:
        # The script's own collate may hold on to an item after its memory has been filled again.
        copy = not getattr(self._local.collate, "__module__", "torch.").startswith("torch.")
        items = [self._shared.get(each, copy) for each in handles]
        with seen_as_worker(0, 1, self._local.seeds.derive("load", at), None):
            return self._local.make_batch(items, at)

    def call(self, shard: int, fn: Callable[..., Any], *arguments: Any) -> Any:
        return self._local.call(shard, fn, *arguments)


class _ItemHandle(NamedTuple):
    """Where a pickled item waits. The pickle and its arrays are at `spans` in its room."""

    worker: int
    start: int
    room: int
    spans: list[tuple[int, int]]


class _SharedItems:
    """A file in memory for each worker, which the others inherit. Without a fork there are none."""

    def __init__(self, workers: int) -> None:
        count = workers if sys.platform == "linux" else 0
        self._files = [memory_file("treadle-items") for _ in range(count)]
        self._maps: dict[int, memoryview] = {}
        self._free: dict[int, list[int]] = defaultdict(list)
        self._end = 0
        self.close = weakref.finalize(self, _close_all, self._files)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedItems, (0,)

    def put(self, worker: int, item: Any) -> bytes | _ItemHandle:
        least = _LEAST_SHARED_BYTES if self._files else math.inf
        pickled, buffers = pickle_apart(item, least)
        if not buffers and len(pickled) < least:
            return pickled
        parts = [memoryview(pickled), *buffers]
        spans, size = lay_out([part.nbytes for part in parts])
        # Rooms come in powers of two, to be used again. Pages that are never written cost nothing.
        room = 1 << (size - 1).bit_length()
        if not self._free[room]:
            self._free[room].append(self._end)
            self._end += room
            if self._end > os.fstat(self._files[worker]).st_size:
                os.ftruncate(self._files[worker], 2 * self._end)
        handle = _ItemHandle(worker, self._free[room].pop(), room, spans)
        for view, part in zip(self._views(handle), parts, strict=True):
            view[:] = part
        return handle

    def get(self, handle: bytes | _ItemHandle, copy: bool) -> Any:
        if isinstance(handle, bytes):
            return pickle.loads(handle)
        pickled, *buffers = self._views(handle)
        return pickle.loads(pickled, buffers=map(bytearray, buffers) if copy else buffers)

    def free(self, rooms: Iterable[tuple[int, int]]) -> None:
        for room, start in rooms:
            self._free[room].append(start)

    def _views(self, item: _ItemHandle) -> list[memoryview]:
        if len(self._maps.get(item.worker, b"")) < item.start + item.room:
            self._maps[item.worker] = memoryview(mmap.mmap(self._files[item.worker], 0))
        memory = self._maps[item.worker][item.start :]
        return [memory[start:stop] for start, stop in item.spans]


def _close_all(files: list[int]) -> None:
    for each in files:
        os.close(each)
