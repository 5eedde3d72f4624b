"""Keeping every process's copy of the model the same, and refusing a model where that fails."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from treadle.core.distributed import Group
from treadle.errors import UsageError
from treadle.learners.protocol import Setup
from treadle.torch import _compat
from treadle.torch.buffers import BufferSnapshot, copy_all
from treadle.torch.distributed.reducer import in_buckets
from treadle.torch.model import Model, is_writable
from treadle.torch.sharding import is_sharded, processes_sharing

# Small enough that the sums of squares below are exact in a float64.
_MODULUS = 65521
_BROADCAST_BYTES = 256 << 20


def broadcast(given: Iterable[torch.Tensor], source: int) -> None:
    """Give every process the values that `source` has in these tensors."""
    tensors = [tensor for tensor in given if is_writable(tensor) and not is_sharded(tensor)]
    for places in in_buckets(tensors, _BROADCAST_BYTES, _BROADCAST_BYTES):
        parts = [tensors[place].detach() for place in places]
        joined = torch.cat([part.reshape(-1) for part in parts])
        if joined.numel():
            # As bytes, because no back end takes every dtype.
            dist.broadcast(joined.view(torch.uint8), source)
        if dist.get_rank() != source:
            copy_all(parts, _compat.unflatten(joined, parts))


def buffer_summary(start: BufferSnapshot) -> list[float]:
    """Numbers whose totals over the processes show which buffers to share, and how."""
    numbers: list[float] = []
    for saved in start:
        size = 0 if (tensor := saved.buffer.slot.get()) is None else tensor.numel() % _MODULUS + 1
        numbers += (size, size * size, saved.is_cache(), saved.needs_sharing())
    return numbers


def share_buffers(
    start: BufferSnapshot, source: int, totals: Sequence[float], group: Group
) -> None:
    """Give every process the buffers of `source`, but for caches and constants."""
    alike, resized = [], []
    for place, slot in enumerate(saved.buffer.slot for saved in start):
        sizes, squares, cache, changing = totals[4 * place : 4 * place + 4]
        if cache or not changing:
            continue
        # The variance is zero only if all sizes are equal.
        if sizes**2 != group.size * squares:
            resized += [slot] if slot.persistent else []
        elif (tensor := slot.get()) is not None:
            alike.append(tensor)
    broadcast(alike, source)
    if resized:
        mine = [slot.get() for slot in resized]
        theirs = group.gather([None if held is None else held.cpu() for held in mine])[source]
        for slot, held, value in zip(resized, mine, theirs, strict=True):
            slot.put(value if value is None or held is None else value.to(held.device))
    for saved in start:
        saved.note_shared()


def sync_batch_norm(model: Model) -> str | None:
    """The name of the model's first SyncBatchNorm, if it has one."""
    found = (name for name, each in model.modules().items() if isinstance(each, nn.SyncBatchNorm))
    return next((f"model.{name}".rstrip(".") for name in found), None)


def _check_sync_batch_norm(name: str, setup: Setup) -> None:
    if setup.exact:
        raise UsageError(
            f"{name} is a SyncBatchNorm, whose statistics depend on the number of processes. "
            "Leave out exact=True, or use plain BatchNorm."
        )
    if not (setup.even or setup.even_unasked):
        raise UsageError(
            f"{name} is a SyncBatchNorm, which hangs unless all processes make equally many "
            "passes. Give the training data even=True, as in treadle.Batches(data, 64, even=True). "
            "A DataLoader needs drop_last=True, and a batch size that the processes can share."
        )


def check_model(model: Model, setup: Setup) -> None:
    modules = list(model.module.modules())
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in modules):
        raise UsageError("FullyShardedDataParallel is not supported. Use FSDP2's fully_shard.")
    if setup.group.size > 1 and (layer := sync_batch_norm(model)):
        _check_sync_batch_norm(layer, setup)
    sharded = {name: p for name, p in model.parameters().items() if is_sharded(p)}
    if sharded and setup.exact:
        raise UsageError(
            "exact=True needs the whole model on every process: FSDP adds gradients in an order "
            "that depends on their number. Leave out exact=True, or fully_shard."
        )
    sharing = processes_sharing(model.fsdp)
    for name, parameter in sharded.items():
        if sharing.get(id(parameter)) != setup.group.size:
            raise UsageError(
                f"{name} is spread over a mesh by something other than fully_shard over all "
                "processes. Tensor and pipeline parallelism are not supported, because every "
                "process gets micro-batches of its own. Use only fully_shard(model), with no "
                "mesh or with one of all processes."
            )
