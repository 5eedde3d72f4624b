"""Taking a model's buffers, such as BatchNorm's statistics, back to an earlier moment."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from treadle.errors import UsageError
from treadle.torch import _compat
from treadle.torch.model import BufferSlot, buffer_slots, is_writable

# A buffer of this size outside the state dict, such as a mask, is copied only if it changes.
_LARGE_BYTES = 1 << 16
_STATISTICS = re.compile("^running_|^moving_|^num_batches_tracked$")
_CACHES = re.compile("cache|inv_freq")


@dataclass(slots=True)
class TrackedBuffer:
    """A buffer, and what earlier passes have shown about it."""

    slot: BufferSlot
    name: str
    is_cache: bool = False
    first_version: tuple[int, int] | None = None

    def save(self) -> "SavedBuffer":
        tensor = self.slot.get()
        attributes = None if self.slot.persistent else vars(self.slot.module).copy()
        if tensor is None or self.is_cache or tensor.is_inference() or not is_writable(tensor):
            return SavedBuffer(self, tensor, None, attributes)
        if attributes is None or tensor.nbytes < _LARGE_BYTES:
            return SavedBuffer(self, tensor, tensor.detach().clone(), attributes)
        now = (id(tensor), _compat.version(tensor))
        values = None if now == self.first_version else tensor.detach().clone()
        self.first_version = self.first_version or now
        return SavedBuffer(self, tensor, values, attributes, now[1])


def track_buffers(*models: nn.Module) -> list[TrackedBuffer]:
    names = {slot: name for model in models for name, slot in buffer_slots(model).items()}
    return [TrackedBuffer(slot, name) for slot, name in names.items()]


class SavedBuffer(NamedTuple):
    """The tensor in a buffer's place, and a copy of its values unless it is a constant.

    Outside the state dict there are also the module's `attributes`, and a large one's `version`.
    """

    buffer: TrackedBuffer
    tensor: torch.Tensor | None
    values: torch.Tensor | None
    attributes: dict[str, Any] | None
    version: int | None = None

    def is_constant(self) -> bool:
        """Whether the buffer is known to be as it was saved, without a look at its values."""
        if self.buffer.slot.get() is not self.tensor:
            return False
        if self.version is None:
            return self.values is None
        return bool(_compat.version(self.tensor) == self.version)

    def is_cache(self) -> bool:
        """Whether the buffer is a table that its module makes anew, and so is to be left alone.

        A module remembers elsewhere what such a table was made for, as rotary tables do the
        longest input. So it is one outside the state dict that is replaced by a tensor of another
        shape, or along with an attribute.
        """
        before, attributes = self.tensor, self.attributes
        if attributes is not None and (now := self.buffer.slot.get()) is not before:
            module, key = self.buffer.slot
            if now is None or before is None or now.shape != before.shape or _CACHES.search(key):
                self.buffer.is_cache = True
            elif now.ndim:
                changed = {k for k, v in vars(module).items() if attributes.get(k) is not v}
                self.buffer.is_cache |= bool(changed - {"training"})
        return self.buffer.is_cache


class BufferSnapshot(list[SavedBuffer]):
    """All of a model's buffers at one moment."""

    def __init__(self, buffers: Iterable[TrackedBuffer]) -> None:
        super().__init__(map(TrackedBuffer.save, buffers))

    def retaken(self) -> "BufferSnapshot":
        """The same buffers as they are now."""
        return BufferSnapshot(saved.buffer for saved in self)

    def _changing(self) -> Iterator[SavedBuffer]:
        return (saved for saved in self if not (saved.is_cache() or saved.is_constant()))

    def restore(self) -> None:
        for buffer, tensor, values, _, _ in self._changing():
            buffer.slot.put(tensor)
            if tensor is not None and values is not None:
                if tensor.shape != values.shape:
                    tensor.resize_(values.shape)
                tensor.detach().copy_(values)

    def in_place(self) -> bool:
        """Whether only values have changed since, so that the device can put them back."""
        return all(
            buffer.slot.get() is tensor
            and (tensor is None or values is None or tensor.shape == values.shape)
            for buffer, tensor, values, _, _ in self._changing()
        )

    def restore_if(self, flag: torch.Tensor) -> None:
        """`restore` without a wait for `flag`. The buffers must be `in_place`."""
        wanted = flag.bool()
        for _, tensor, values, _, _ in self._changing():
            if tensor is not None and values is not None:
                now = tensor.detach()
                torch.where(wanted.to(now.device), values, now, out=now)

    def check_exact(self) -> None:
        """Refuse a change that would be lost when each micro-batch starts from this snapshot."""
        for buffer, _, values, _, _ in self._changing():
            key = buffer.slot.key
            if _STATISTICS.search(key) or _CACHES.search(key) or _equal(buffer.slot.get(), values):
                continue
            raise UsageError(
                f"A pass changed the buffer {buffer.name}. Under exact=True each "
                "micro-batch starts from the step's buffers, so all changes but the first one's "
                "would be lost. That suits only running statistics and caches. Leave out "
                "exact=True, or change the buffer in a step handler."
            )


def _equal(now: torch.Tensor | None, before: torch.Tensor | None) -> bool:
    if now is None or before is None or now.shape != before.shape:
        return False
    return bool(((now == before) | (now.isnan() & before.isnan())).all())
