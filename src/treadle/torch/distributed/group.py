"""Joining the process group that `torchrun` describes, and the loop's exchanges over it.

Those go over gloo, so none waits for the device.
"""

import atexit
import os
import pickle
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from treadle.core.distributed import (
    Group,
    JoinedGroup,
    launched_size,
    pickled,
    rendezvous,
    under_torchrun,
)

T = TypeVar("T")

# Most values fit in this many bytes, with their length, and then need one exchange only.
_FIRST_BYTES = 2048

_current: tuple[Any, "TorchGroup"] | None = None


def processes() -> "TorchGroup | None":
    """The group, if there are several processes. All must make the first call together."""
    global _current
    if not _join() or dist.get_world_size() == 1:
        return None
    if _current is None or _current[0] is not dist.group.WORLD:
        _current = (dist.group.WORLD, TorchGroup())
    return _current[1]


class TorchGroup(JoinedGroup):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._channel = dist.new_group(backend="gloo")
        self._twin: TorchGroup | None = None

    def side_channel(self) -> Group:
        self._twin = self._twin or TorchGroup()
        return self._twin

    def post_flags(self, flags: int) -> Callable[[], int]:
        bits = torch.tensor([flags], device="cpu")
        work = dist.all_reduce(bits, dist.ReduceOp.BOR, self._channel, async_op=True)

        def wait() -> int:
            work.wait()
            return int(bits)

        return wait

    def add_up(self, numbers: list[float]) -> list[float]:
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_reduce(values, dist.ReduceOp.SUM, self._channel)
        return values.tolist()

    def gather(self, value: T) -> list[T]:
        body = pickled(value)
        message = len(body).to_bytes(8, "little") + body
        messages = self._exchange(message[:_FIRST_BYTES], _FIRST_BYTES)
        ends = [8 + int.from_bytes(each[:8], "little") for each in messages]
        if max(ends) > _FIRST_BYTES:
            rests = self._exchange(message[_FIRST_BYTES:], max(ends) - _FIRST_BYTES)
            messages = [first + rest for first, rest in zip(messages, rests, strict=True)]
        # These bytes come from the run's own processes, never from a file.
        return [
            value if rank == self.rank else pickle.loads(each[8:end])
            for rank, (each, end) in enumerate(zip(messages, ends, strict=True))
        ]

    def _exchange(self, data: bytes, length: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(everyone, mine, self._channel)
        return [each.numpy().tobytes() for each in everyone]


def _join() -> bool:
    """Join if a launcher asks for it and the script has not. Say whether there is a group."""
    if not dist.is_available():
        return False
    if dist.is_initialized():
        return True
    if launched_size() == 1 and not under_torchrun():
        return False
    rendezvous("Start the script with torchrun, or unset WORLD_SIZE to train on one process.")
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"treadle/{_attempt(store, rank, size)}", store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_leave, os.getpid())
    return True


def _attempt(store: dist.Store, rank: int, size: int) -> str:
    """A name that only the processes of this attempt know.

    `torchrun` keeps its store over restarts, where dead workers' addresses would be found. Its
    restart count is no help, as it differs from node to node. So each process leaves a fresh
    name, and the main one answers under that name until all have confirmed.
    """
    mine = uuid.uuid4().hex
    if rank:
        store.set(f"treadle/asks/{rank}", mine)
        attempt = store.get(f"treadle/answer/{mine}").decode()
        store.set(f"treadle/{attempt}/heard/{rank}", "")
        return attempt
    waiting = set(range(1, size))
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    while waiting := {r for r in waiting if not store.check([f"treadle/{mine}/heard/{r}"])}:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The processes {sorted(waiting)} never joined. See their output.")
        for other in waiting:
            if store.check([f"treadle/asks/{other}"]):
                store.set(f"treadle/answer/{store.get(f'treadle/asks/{other}').decode()}", mine)
        time.sleep(0.01)
    return mine


def _leave(pid: int) -> None:
    # After an error the others may be stuck in a collective, which closing would wait for.
    if os.getpid() == pid and dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
