"""Taking a model's buffers, such as BatchNorm's statistics, back to an earlier moment."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from treadle.errors import UsageError
from treadle.torch import _compat
from treadle.torch.model import buffers_of, is_writable

# A buffer of this size outside the state dict, such as a mask, is copied only if it changes.
_LARGE_BYTES = 1 << 16
_STATISTICS = re.compile("^running_|^moving_|^num_batches_tracked$")
_CACHES = re.compile("cache|inv_freq")


class _Kept(NamedTuple):
    """The tensor in a buffer's place, and a copy of its values unless it is a constant.

    Outside the state dict there are also the module's `attributes`, and a large one's `version`.
    """

    tensor: torch.Tensor | None
    values: torch.Tensor | None
    attributes: dict[str, Any] | None = None
    version: int | None = None


Saved = list[_Kept]


class Buffers:
    """Holds places, not tensors, because a forward pass may put a new tensor in a buffer's."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        paths = {module: path for model in models for path, module in model.named_modules()}
        self._slots = [(module, key) for module in paths for key in buffers_of(module)]
        self._names = [f"{paths[module]}.{key}".lstrip(".") for module, key in self._slots]
        self._caches: set[int] = set()
        self._first_versions: dict[int, tuple[int, int]] = {}

    def tensors(self) -> list[torch.Tensor | None]:
        return [buffers_of(module).get(key) for module, key in self._slots]

    def put(self, place: int, tensor: torch.Tensor | None) -> None:
        module, key = self._slots[place]
        module._buffers[key] = tensor

    def persistent(self, place: int) -> bool:
        module, key = self._slots[place]
        return key not in module._non_persistent_buffers_set

    def save(self) -> Saved:
        return [self._kept(place, tensor) for place, tensor in enumerate(self.tensors())]

    def _kept(self, place: int, tensor: torch.Tensor | None) -> _Kept:
        attributes = None if self.persistent(place) else vars(self._slots[place][0]).copy()
        if tensor is None or place in self._caches:
            return _Kept(tensor, None, attributes)
        if tensor.is_inference() or not is_writable(tensor):
            return _Kept(tensor, None, attributes)
        if attributes is None or tensor.nbytes < _LARGE_BYTES:
            return _Kept(tensor, tensor.detach().clone(), attributes)
        now = (id(tensor), _compat.version(tensor))
        constant = self._first_versions.get(place) == now
        self._first_versions.setdefault(place, now)
        return _Kept(tensor, None if constant else tensor.detach().clone(), attributes, now[1])

    def is_constant(self, place: int, saved: Saved) -> bool:
        """Whether the buffer is known to be as it was saved, without a look at its values."""
        module, key = self._slots[place]
        tensor, values, _, version = saved[place]
        if buffers_of(module).get(key) is not tensor:
            return False
        if tensor is None or version is None:
            return values is None
        return _compat.version(tensor) == version

    def is_cache(self, place: int, saved: Saved) -> bool:
        """Whether the buffer is a table that its module makes anew, and so is to be left alone.

        A module remembers elsewhere what such a table was made for, as rotary tables do the
        longest input. So it is one outside the state dict that is replaced by a tensor of another
        shape, or along with an attribute.
        """
        module, key = self._slots[place]
        now, (before, _, attributes, _) = buffers_of(module).get(key), saved[place]
        if attributes is not None and now is not before:
            if now is None or before is None or now.shape != before.shape or _CACHES.search(key):
                self._caches.add(place)
            elif now.ndim:
                changed = {k for k, v in vars(module).items() if attributes.get(k) is not v}
                self._caches.update([place] if changed - {"training"} else [])
        return place in self._caches

    def _moving(self, saved: Saved) -> Iterable[tuple[int, _Kept]]:
        for place, kept in enumerate(saved):
            if not (self.is_cache(place, saved) or self.is_constant(place, saved)):
                yield place, kept

    def restore(self, saved: Saved) -> None:
        for place, (tensor, values, _, _) in self._moving(saved):
            self.put(place, tensor)
            if tensor is not None and values is not None:
                if tensor.shape != values.shape:
                    tensor.resize_(values.shape)
                tensor.detach().copy_(values)

    def in_place(self, saved: Saved) -> bool:
        """Whether only values have changed since, so that the device can put them back."""
        now = self.tensors()
        return all(
            now[place] is tensor
            and (tensor is None or values is None or tensor.shape == values.shape)
            for place, (tensor, values, _, _) in self._moving(saved)
        )

    def restore_if(self, flag: torch.Tensor, saved: Saved) -> None:
        """`restore` without a wait for `flag`. The buffers must be `in_place`."""
        wanted = flag.bool()
        for _, (tensor, values, _, _) in self._moving(saved):
            if tensor is not None and values is not None:
                now = tensor.detach()
                torch.where(wanted.to(now.device), values, now, out=now)

    def check_exact(self, start: Saved) -> None:
        """Refuse a change since `start` that would be lost when each micro-batch starts there."""
        tensors = self.tensors()
        for place, kept in self._moving(start):
            key = self._slots[place][1]
            if (
                _STATISTICS.search(key)
                or _CACHES.search(key)
                or _equal(tensors[place], kept.values)
            ):
                continue
            raise UsageError(
                f"A pass changed the buffer {self._names[place]}. Under exact=True each "
                "micro-batch starts from the step's buffers, so all changes but the first one's "
                "would be lost. That suits only running statistics and caches. Leave out "
                "exact=True, or change the buffer in a step handler."
            )


def _equal(now: torch.Tensor | None, before: torch.Tensor | None) -> bool:
    if now is None or before is None or now.shape != before.shape:
        return False
    return bool(((now == before) | (now.isnan() & before.isnan())).all())
