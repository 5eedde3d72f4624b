"""Keeping every process's copy of the model the same."""

from collections.abc import Iterable, Sequence

import torch

from treadle.core.distributed import Group
from treadle.torch.buffers import Buffers, Saved
from treadle.torch.distributed.flat import broadcast
from treadle.torch.model import is_writable
from treadle.torch.sharding import is_sharded

# Small enough that the sums of squares below are exact in a float64.
_MODULUS = 65521


def copy_from_main(tensors: Iterable[torch.Tensor]) -> None:
    broadcast([t for t in tensors if is_writable(t) and not is_sharded(t)], 0)


def buffer_checks(buffers: Buffers, start: Saved) -> list[float]:
    """Numbers whose totals over the processes show which buffers to share, and how."""
    numbers: list[float] = []
    for place, tensor in enumerate(buffers.tensors()):
        size = 0 if tensor is None else tensor.numel() % _MODULUS + 1
        cache, constant = buffers.is_cache(place, start), buffers.is_constant(place, start)
        numbers += (size, size * size, cache, not constant)
    return numbers


def share_buffers(buffers: Buffers, source: int, totals: Sequence[float], group: Group) -> None:
    """Give every process the buffers of `source`, but for caches and constants."""
    alike, resized = [], []
    for place, tensor in enumerate(buffers.tensors()):
        sizes, squares, cache, moving = totals[4 * place : 4 * place + 4]
        if cache or not moving:
            continue
        # The variance is zero only if all sizes are equal.
        if sizes**2 != group.size * squares:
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
