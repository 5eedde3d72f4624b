"""Taking a model's buffers, such as BatchNorm's statistics, back to an earlier moment."""

from collections.abc import Iterable

import torch
from torch import nn

from treadle.torch.model import is_writable

Saved = list[tuple[torch.Tensor | None, torch.Tensor | None]]
"""For each buffer, the tensor in its place and a copy of its values."""


class Buffers:
    """Holds places, not tensors, because a forward pass may put a new tensor in a buffer's."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        modules = dict.fromkeys(module for model in models for module in model.modules())
        self._slots = [(module, key) for module in modules for key in module._buffers]

    def tensors(self) -> list[torch.Tensor | None]:
        return [module._buffers.get(key) for module, key in self._slots]

    def put(self, place: int, tensor: torch.Tensor | None) -> None:
        module, key = self._slots[place]
        module._buffers[key] = tensor

    def may_be_cache(self, place: int) -> bool:
        """Whether the buffer is outside the state dict.

        If such a one changes size it is a cache, such as rotary tables grown for a longer input.
        Its module remembers the new size elsewhere, so it must not be taken back.
        """
        module, key = self._slots[place]
        return key in module._non_persistent_buffers_set

    def save(self) -> Saved:
        return [
            (t, t.detach().clone() if t is not None and is_writable(t) else None)
            for t in self.tensors()
        ]

    def restore(self, saved: Saved) -> None:
        for place, (now, (tensor, values)) in enumerate(zip(self.tensors(), saved, strict=True)):
            resized = getattr(now, "shape", None) != getattr(values, "shape", None)
            if resized and self.may_be_cache(place):
                continue
            self.put(place, tensor)
            if tensor is not None and values is not None:
                if tensor.shape != values.shape:
                    tensor.resize_(values.shape)
                tensor.detach().copy_(values)
