"""DTensors, as FSDP2 and tensor parallelism make them. A process holds one part of each."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from treadle.core.frameworks import LazyArray
from treadle.torch import _compat

in_pass = ContextVar("treadle_in_pass", default=False)
"""Whether a loss function is running, which all processes that share its batch do together."""


def is_sharded(value: Any) -> bool:
    # By attribute, because importing DTensor takes a second.
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def local(tensor: Any) -> torch.Tensor:
    """This process's part, which shares the tensor's memory. A plain tensor is its own part."""
    part: torch.Tensor = tensor
    if is_sharded(tensor):
        # Without gradients this passes by DTensor's dispatch, which is slow.
        with torch.no_grad():
            part = tensor.to_local().detach()
    return part


def whole(value: Any) -> Any:
    """A plain tensor in place of a DTensor. All processes of its mesh must make the call."""
    return value.full_tensor() if is_sharded(value) else value


def with_part(like: Any, part: torch.Tensor) -> torch.Tensor:
    """A tensor that is spread as `like` is, and of which this process holds `part`."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def computing_device(tensor: Any) -> torch.device:
    """Where its passes run. With CPU offload, a part waits on the host in between."""
    device: torch.device = tensor.device
    if not is_sharded(tensor) or (kind := tensor.device_mesh.device_type) == device.type:
        return device
    return torch.device(kind, torch.get_device_module(kind).current_device())


def scale_gradients(parameters: Iterable[nn.Parameter], factor: float | torch.Tensor) -> None:
    if parts := [local(gradient) for p in parameters if (gradient := p.grad) is not None]:
        _compat.foreach_mul_(parts, factor)


def complete_gradients(parameters: Iterable[Any]) -> None:
    """Spread each gradient as its parameter is. Sequence parallelism leaves terms of a sum."""
    for parameter in parameters:
        if is_sharded(gradient := parameter.grad) and gradient.placements != parameter.placements:
            parameter.grad = gradient.redistribute(placements=parameter.placements)


def copies(tensor: Any) -> int:
    """How many processes hold the same part of it. All hold a plain tensor."""
    pairs = (
        zip(tensor.device_mesh.shape, tensor.placements, strict=True) if is_sharded(tensor) else ()
    )
    distinct = math.prod(size for size, placement in pairs if not placement.is_replicate())
    return int(torch.distributed.get_world_size() // distinct)


def parts(array: Any) -> list[tuple[tuple[int, ...], Any]] | None:
    """If it is sharded: the part that this process stores, if any, after where it begins."""
    if not is_sharded(array):
        return None
    places = zip(array.device_mesh.get_coordinate(), array.placements, strict=True)
    first_copy = all(place == 0 for place, placement in places if placement.is_replicate())
    # A slice of a larger mesh has siblings, each with the whole array.
    stores = first_copy and 0 in array.device_mesh.mesh and local(array).numel()
    return [(offset(array), local(array))] if stores else []


def offset(tensor: Any) -> tuple[int, ...]:
    """Where this process's part begins."""
    return tuple(tensor.__create_chunk_list__()[0].offsets)


def read_like(stored: Any, model: Any, device: str | None = None) -> Any:
    """Read a stored array: only this process's part, if `model` is sharded and has its shape.

    That part goes to `device`, or else to where the model's is.
    """
    if not isinstance(stored, LazyArray):
        return stored
    if not is_sharded(model) or stored.shape != tuple(model.shape):
        return stored.whole()
    mine = stored.region(offset(model), tuple(local(model).shape))
    # Not `with_part`, which would move it to the mesh's device.
    read = torch.empty_like(model, dtype=mine.dtype, device=device or model.device)
    local(read).copy_(mine)
    return read


def keep_loss_parallel(loss: torch.Tensor) -> None:
    """A loss that was computed under `loss_parallel()` needs that in its backward pass too.

    By then the loss function has left its block, so the loss's own operations enter it again.
    """
    if not (is_sharded(loss) and _compat.is_loss_parallel()):
        return
    from torch.distributed.tensor.parallel import loss_parallel

    block = ExitStack()

    def enter(*_: Any) -> None:
        if not _compat.is_loss_parallel():  # It cannot be nested.
            block.enter_context(loss_parallel())

    node: Any = loss.grad_fn
    while node is not None:
        node.register_prehook(enter)
        node.register_hook(lambda *_: block.close())
        ends = node.name().startswith("LogSoftmax") or not node.next_functions
        node = None if ends else node.next_functions[0][0]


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
