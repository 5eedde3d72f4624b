"""Parameters that FSDP2 has sharded. Each is a DTensor, of which a process holds one part."""

import functools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from treadle.core.frameworks import LazyArray
from treadle.torch import _compat


def is_sharded(value: Any) -> bool:
    # By attribute, because importing DTensor takes a second.
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def local(tensor: Any) -> torch.Tensor:
    """This process's part, which shares the tensor's memory. A plain tensor is its own part."""
    part: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def scale_gradients(parameters: Iterable[nn.Parameter], factor: float | torch.Tensor) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            local(parameter.grad).mul_(factor)


def copies(tensor: Any) -> int:
    """How many processes hold the same part of a sharded tensor."""
    pairs = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in pairs if placement.is_replicate())


def part(tensor: Any) -> tuple[torch.Tensor | None, tuple[int, ...]]:
    """The part that this process stores, if any, and where it begins in the whole."""
    places = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    first_copy = all(place == 0 for place, placement in places if placement.is_replicate())
    mine = local(tensor)
    return mine if first_copy and mine.numel() else None, _offset(tensor)


def _offset(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.__create_chunk_list__()[0].offsets)


def read_like(stored: Any, model: Any) -> Any:
    """Read a stored array: only this process's part, if `model` is sharded and has its shape."""
    if not isinstance(stored, LazyArray):
        return stored
    if not is_sharded(model) or stored.shape != tuple(model.shape):
        return stored.whole()
    from torch.distributed.tensor import DTensor

    mine = stored.region(_offset(model), tuple(local(model).shape)).to(model.device)
    return DTensor.from_local(
        mine, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def fsdp_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []


def _records(model: nn.Module) -> list[Any]:
    # Modules that were sharded together have the same records.
    found = {id(r): r for module in fsdp_modules(model) for r in _compat.fsdp_records(module)}
    return list(found.values())


def processes_sharing(model: nn.Module) -> dict[int, int]:
    """By the id of each of FSDP's parameters, over how many processes it averages the gradient."""
    return {id(_compat.sharded_parameter(r)): _compat.sharing_processes(r) for r in _records(model)}


class ParameterUsage:
    """Which of FSDP's parameters a step's losses depend on.

    FSDP gives the others a gradient of zeros, on which weight decay and momentum would act.
    """

    def __init__(self, model: nn.Module) -> None:
        self._records = _records(model)
        self.used = [0.0] * len(self._records)
        """1 for each parameter that this process has used."""

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Around a backward pass."""
        hooks = [
            whole.register_post_accumulate_grad_hook(functools.partial(self._reached, place))
            for place, whole in enumerate(map(_compat.gathered_parameter, self._records))
            if not self.used[place] and whole is not None and whole.requires_grad
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _reached(self, place: int, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            self.used[place] = 1.0

    def drop_unused(self, totals: Sequence[float]) -> None:
        """`totals` are the sums of `used` over the processes."""
        for record, total in zip(self._records, totals, strict=True):
            if not total:
                _compat.sharded_parameter(record).grad = None


@contextmanager
def zero_gradients(loss: torch.Tensor) -> Iterator[None]:
    """Make the backward pass of `loss` run in full and give zeros, even if `loss` is NaN.

    FSDP needs every process in every pass. Scaling by 0 would not do: the gradient of a mean over
    nothing is 0 / 0. So each operation is handed zeros, whatever the one after it made.
    """

    def zeros(gradients: Any) -> Any:
        return tuple(None if g is None else torch.zeros_like(g) for g in gradients)

    hooks: dict[Any, Any] = {}
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in hooks:
            hooks[node] = node.register_prehook(zeros)
            waiting += [before for before, _ in node.next_functions]
    try:
        yield
    finally:
        for hook in hooks.values():
            hook.remove()
