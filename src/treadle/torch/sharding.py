"""Parameters that FSDP2 has sharded. Each is a DTensor, of which a process holds one part."""

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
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
    """How many processes hold the same part of it. All hold a plain tensor."""
    if not is_sharded(tensor):
        return torch.distributed.get_world_size()
    pairs = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in pairs if placement.is_replicate())


def parts(array: Any) -> list[tuple[tuple[int, ...], Any]] | None:
    """If it is sharded: the part that this process stores, if any, after where it begins."""
    if not is_sharded(array):
        return None
    places = zip(array.device_mesh.get_coordinate(), array.placements, strict=True)
    first_copy = all(place == 0 for place, placement in places if placement.is_replicate())
    return [(_offset(array), local(array))] if first_copy and local(array).numel() else []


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


def _records(modules: Sequence[Any]) -> list[Any]:
    # Modules that were sharded together have the same records.
    found = {id(r): r for module in modules for r in _compat.fsdp_records(module)}
    return list(found.values())


def processes_sharing(modules: Sequence[Any]) -> dict[int, int]:
    """By the id of each of FSDP's parameters, over how many processes it averages the gradient."""
    return {id(_compat.sharded_parameter(r)): _compat.mesh_of(r).size() for r in _records(modules)}


class ParameterUsage:
    """Which of FSDP's parameters a step's losses depend on.

    FSDP gives the others a gradient of zeros, on which weight decay and momentum would act.
    """

    def __init__(self, modules: Sequence[Any]) -> None:
        self._records = _records(modules)
        self.used = [0.0] * len(self._records)
        """1 for each parameter that this process has used."""

    def counting(self) -> ExitStack:
        """Around a backward pass."""
        hooks = ExitStack()
        for place, whole in enumerate(map(_compat.gathered_parameter, self._records)):
            if not self.used[place] and whole is not None and whole.requires_grad:
                reached = functools.partial(self._reached, place)
                hooks.enter_context(whole.register_post_accumulate_grad_hook(reached))
        return hooks

    def _reached(self, place: int, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            self.used[place] = 1.0

    def drop_unused(self, totals: Sequence[float]) -> None:
        """`totals` are the sums of `used` over the processes."""
        for record, total in zip(self._records, totals, strict=True):
            if not total:
                _compat.sharded_parameter(record).grad = None


def backward_with_zeros(loss: torch.Tensor) -> None:
    """Run the backward pass of `loss` in full so that it gives zeros, even if `loss` is NaN.

    FSDP needs every process in every pass. Scaling by 0 would not do: the gradient of a mean over
    nothing is 0 / 0. So each operation is handed zeros, whatever the one after it made.
    """

    def zeros(gradients: Any) -> Any:
        return tuple(None if g is None else torch.zeros_like(g) for g in gradients)

    with ExitStack() as hooks:
        for node in graph_nodes(loss):
            hooks.enter_context(node.register_prehook(zeros))
        loss.backward()


def graph_nodes(loss: torch.Tensor) -> set[Any]:
    """The operations of its backward pass."""
    seen = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return seen
