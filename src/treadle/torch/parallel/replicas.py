"""Keeping every process's copy of the model the same."""

from collections.abc import Iterable, Sequence

import torch

from treadle.group import Group
from treadle.torch.buffers import Buffers
from treadle.torch.model import is_writable
from treadle.torch.parallel.flat import broadcast
from treadle.torch.sharding import is_sharded

# Small enough that the sums of squares below are exact in a float64.
_MODULUS = 65521


def copy_from_main(tensors: Iterable[torch.Tensor]) -> None:
    broadcast([t for t in tensors if is_writable(t) and not is_sharded(t)], 0)


def size_checks(buffers: Buffers) -> list[float]:
    """Numbers whose totals over the processes show which buffers differ in size between them."""
    numbers: list[float] = []
    for place, tensor in enumerate(buffers.tensors()):
        size = 0 if tensor is None else tensor.numel() % _MODULUS + 1
        # No size has the square 1 and the value 0, so a cache always shows as differing.
        numbers += (0, 1) if buffers.is_cache(place) else (size, size * size)
    return numbers


def share_buffers(buffers: Buffers, source: int, totals: Sequence[float], group: Group) -> None:
    """Give every process the buffers of `source`."""
    alike, resized = [], []
    for place, tensor in enumerate(buffers.tensors()):
        # The variance is zero only if all sizes are equal.
        if totals[2 * place] ** 2 != group.size * totals[2 * place + 1]:
            resized += [place] if buffers.persistent(place) else []
        elif tensor is not None and is_writable(tensor) and not is_sharded(tensor):
            alike.append(tensor)
    broadcast(alike, source)
    if resized:
        mine = buffers.tensors()
        values = [None if (t := mine[place]) is None else t.cpu() for place in resized]
        for place, value in zip(resized, group.gather(values)[source], strict=True):
            held = mine[place]
            buffers.put(place, value if value is None or held is None else value.to(held.device))
