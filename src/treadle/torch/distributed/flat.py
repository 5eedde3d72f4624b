"""Many tensors in one buffer, so that one collective serves them all."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

_BROADCAST_BYTES = 256 << 20


class Flat:
    """A buffer with a place for each parameter's gradient, padded to a `multiple` of elements."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        multiple: int = 1,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.buffer = parameters[0].new_zeros(-(-sum(sizes) // multiple) * multiple, dtype=dtype)
        # Fused optimizers need a gradient laid out as its parameter is.
        self.views = [
            part.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for p, part in zip(parameters, self.buffer[: sum(sizes)].split(sizes), strict=True)
        ]

    def fill(self, gradients: Sequence[torch.Tensor | None]) -> None:
        for view, gradient in zip(self.views, gradients, strict=True):
            if gradient is None:
                view.zero_()
            else:
                view.copy_(gradient.to_dense())


def in_buckets(tensors: Sequence[torch.Tensor], first: float, later: float) -> list[list[int]]:
    """The tensors' places, in order, in lists of one dtype and device and about so many bytes."""
    buckets: list[list[int]] = []
    filling: dict[object, list[int]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for place, tensor in enumerate(tensors):
        kind = (tensor.dtype, tensor.device)
        filling[kind].append(place)
        sizes[kind] += tensor.nbytes
        if sizes[kind] >= (later if buckets else first):
            buckets.append(filling.pop(kind))
            del sizes[kind]
    return buckets + list(filling.values())


def broadcast(tensors: Sequence[torch.Tensor], source: int) -> None:
    """Give every process the values that `source` has in these tensors."""
    for places in in_buckets(tensors, _BROADCAST_BYTES, _BROADCAST_BYTES):
        parts = [tensors[place].detach() for place in places]
        joined = torch.cat([part.reshape(-1) for part in parts])
        if joined.numel():
            # As bytes, because no back end takes every dtype.
            dist.broadcast(joined.view(torch.uint8), source)
        if dist.get_rank() != source:
            for part, values in zip(parts, joined.split([p.numel() for p in parts]), strict=True):
                part.copy_(values.view(part.shape))
