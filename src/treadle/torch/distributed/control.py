"""The loop's exchanges between processes. They go over gloo, so none waits for the device."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from treadle.core.distributed import Group, JoinedGroup, pickled
from treadle.torch.distributed.joining import join

T = TypeVar("T")

# Most values fit in this many bytes, with their length, and then need one exchange only.
_FIRST_BYTES = 2048

_current: tuple[Any, "Processes"] | None = None


def processes() -> "Processes | None":
    """The group, if there are several processes. All must make the first call together."""
    global _current
    if not join() or dist.get_world_size() == 1:
        return None
    if _current is None or _current[0] is not dist.group.WORLD:
        _current = (dist.group.WORLD, Processes())
    return _current[1]


class Processes(JoinedGroup):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._channel = dist.new_group(backend="gloo")
        self._twin: Processes | None = None

    def side_channel(self) -> Group:
        if self._twin is None:
            self._twin = Processes()
        return self._twin

    def post_flags(self, flags: int) -> Callable[[], int]:
        wait = self._reduce(torch.tensor([flags], device="cpu"), dist.ReduceOp.BOR)
        return lambda: int(wait()[0])

    def add_up(self, numbers: list[float]) -> list[float]:
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        return self._reduce(values, dist.ReduceOp.SUM)()

    def _reduce(self, values: torch.Tensor, operation: Any) -> Callable[[], list[float]]:
        work = dist.all_reduce(values, operation, self._channel, async_op=True)

        def wait() -> list[float]:
            work.wait()
            return values.tolist()

        return wait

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
