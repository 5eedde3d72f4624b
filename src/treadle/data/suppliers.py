"""Where a stream's blocks are read: on the loop's thread, or in worker processes."""

import io
import pickle
from collections import deque
from collections.abc import Generator, Mapping
from itertools import islice
from typing import Any

from treadle import frameworks
from treadle.data.blocks import Block, Request, read_blocks
from treadle.data.workers import PREFETCH, Workers
from treadle.frameworks import Raw


class Local:
    """Reads each block when it is asked for. `requests` is keyed by the shard's number."""

    def __init__(self, requests: Mapping[int, Request]) -> None:
        self._requests = requests
        self._readers: dict[int, Generator[Block]] = {}

    def block(self, shard: int) -> Block:
        return next(self._reader(shard))

    def packed(self, task: tuple[int, int]) -> bytes:
        """Up to so many blocks of a shard, ready to leave a worker."""
        shard, count = task
        file = io.BytesIO()
        _ByValue(file).dump(list(islice(self._reader(shard), count)))
        return file.getvalue()

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _reader(self, shard: int) -> Generator[Block]:
        if shard not in self._readers:
            self._readers[shard] = read_blocks(self._requests[shard])
        return self._readers[shard]


class Remote:
    """Reads ahead, about `items` at a time. An iterator cannot be split, so it has one worker."""

    def __init__(self, requests: Mapping[int, Request], workers: int, items: int) -> None:
        count = min(workers, len(requests))
        self._workers = Workers(count, Local(requests).packed)
        self._owner = {shard: place % count for place, shard in enumerate(requests)}
        self._blocks_per_task = {shard: -(-items // each.size) for shard, each in requests.items()}
        self._asked: list[deque[int]] = [deque() for _ in range(count)]
        self._answers: dict[int, deque[bytes]] = {shard: deque() for shard in requests}
        self._ready: dict[int, deque[Block]] = {shard: deque() for shard in requests}
        for shard in [*requests] * PREFETCH:
            self._ask(shard)

    def block(self, shard: int) -> Block:
        if not self._ready[shard]:
            worker = self._owner[shard]
            # A worker answers in order, so answers for its other shards may come first.
            while not self._answers[shard]:
                self._answers[self._asked[worker].popleft()].append(self._workers.result(worker))
            self._ready[shard].extend(pickle.loads(self._answers[shard].popleft()))
            self._ask(shard)
        return self._ready[shard].popleft()

    def close(self) -> None:
        self._workers.close()

    def _ask(self, shard: int) -> None:
        self._asked[self._owner[shard]].append(shard)
        self._workers.submit(self._owner[shard], (shard, self._blocks_per_task[shard]))


class _ByValue(pickle.Pickler):
    """Sends a tensor as its own elements.

    PyTorch would send all the memory that a row is a view of, or else keep a file open for each
    sample in the shuffle buffer.
    """

    def reducer_override(self, value: Any) -> Any:
        framework = frameworks.owner(value)
        dense = framework and type(value) is framework.ARRAY and not framework.take_apart(value)
        if framework is None or not dense:
            return NotImplemented
        return _rebuilt, (framework.NAME, framework.to_raw(value, None))


def _rebuilt(framework: str, raw: Raw) -> Any:
    return frameworks.named(framework).from_raw(raw)
