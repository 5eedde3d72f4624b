"""Taking a model's buffers, such as BatchNorm's statistics, back to an earlier moment."""

from collections.abc import Iterable

import torch
from torch import nn

from treadle.torch.model import is_cache, is_writable

Saved = list[tuple[torch.Tensor | None, torch.Tensor | None]]
"""For each buffer, the tensor in its place and a copy of its values."""


class Buffers:
    """Holds places, not tensors, because a forward pass may put a new tensor in a buffer's."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        modules = dict.fromkeys(module for model in models for module in model.modules())
        self._slots = [(module, key) for module in modules for key in module._buffers]
        self._first = self.tensors()

    def tensors(self) -> list[torch.Tensor | None]:
        return [module._buffers.get(key) for module, key in self._slots]

    def put(self, place: int, tensor: torch.Tensor | None) -> None:
        module, key = self._slots[place]
        module._buffers[key] = tensor

    def persistent(self, place: int) -> bool:
        module, key = self._slots[place]
        return key not in module._non_persistent_buffers_set

    def is_cache(self, place: int) -> bool:
        module, key = self._slots[place]
        return not self.persistent(place) and is_cache(module._buffers.get(key), self._first[place])

    def save(self) -> Saved:
        if not self._slots:
            return []
        return [
            (t, None if t is None or self.is_cache(i) or not is_writable(t) else t.detach().clone())
            for i, t in enumerate(self.tensors())
        ]

    def restore(self, saved: Saved) -> None:
        for place, (tensor, values) in enumerate(saved):
            if self.is_cache(place):
                continue
            self.put(place, tensor)
            if tensor is not None and values is not None:
                if tensor.shape != values.shape:
                    tensor.resize_(values.shape)
                tensor.detach().copy_(values)

    def in_place(self, saved: Saved) -> bool:
        """Whether only values have changed since, so that the device can put them back."""
        for place, (tensor, values) in enumerate(saved):
            module, key = self._slots[place]
            same = module._buffers.get(key) is tensor
            fits = tensor is None or values is None or tensor.shape == values.shape
            if not ((same and fits) or self.is_cache(place)):
                return False
        return True

    def restore_if(self, flag: torch.Tensor, saved: Saved) -> None:
        """`restore` without a wait for `flag`. The buffers must be `in_place`."""
        wanted = flag.bool()
        for place, (tensor, values) in enumerate(saved):
            if tensor is not None and values is not None and not self.is_cache(place):
                now = tensor.detach()
                torch.where(wanted.to(now.device), values, now, out=now)
