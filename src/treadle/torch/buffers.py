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
        self.slots = [(module._buffers, key) for module in modules for key in module._buffers]

    def save(self) -> Saved:
        tensors = [held.get(key) for held, key in self.slots]
        return [
            (t, t.detach().clone() if t is not None and is_writable(t) else None) for t in tensors
        ]

    def restore(self, saved: Saved) -> None:
        for (held, key), (tensor, values) in zip(self.slots, saved, strict=True):
            held[key] = tensor
            if tensor is not None and values is not None:
                if tensor.shape != values.shape:
                    tensor.resize_(values.shape)
                tensor.detach().copy_(values)
