"""Choosing this process's device, and moving batches to it."""

import os
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from treadle import trees
from treadle.errors import UsageError
from treadle.torch.parallel.control import processes

_PID = os.getpid()
_BUILT_FOR = torch.accelerator.current_accelerator()


def setup() -> torch.device:
    """This process's device. Under `torchrun`, this also joins the process group.

    The device is the accelerator of the process's local rank, or else the CPU.
    """
    device = torch.device("cpu")
    if _BUILT_FOR is not None and torch.accelerator.is_available():
        if "LOCAL_RANK" in os.environ and _BUILT_FOR.type != "mps":
            _choose_device(int(os.environ["LOCAL_RANK"]))
        device = torch.device(_BUILT_FOR.type, torch.accelerator.current_device_index())
    processes()
    return device


def _choose_device(local_rank: int) -> None:
    if local_rank >= (count := torch.accelerator.device_count()):
        raise UsageError(
            f"Process {local_rank} of this machine has no device: there are {count}. "
            f"Start torchrun with --nproc-per-node {count}."
        )
    torch.accelerator.set_device_index(local_rank)


def accelerator_in_use() -> Any:
    """The module, such as `torch.cuda`, of an accelerator that this process has started."""
    if _BUILT_FOR is None:
        return None
    module = torch.get_device_module(_BUILT_FOR)
    if hasattr(module, "is_initialized"):
        # This is False in a forked loader worker, which must not touch the device.
        return module if module.is_initialized() else None
    return module if module.is_available() and os.getpid() == _PID else None


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch` with its arrays as tensors on `device`. Other values pass through."""
    # A copy to the host must be finished before it is read.
    non_blocking = device.type == "cuda"

    def move(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc":
            leaf = _from_numpy(np.asarray(leaf))
        if isinstance(leaf, torch.Tensor | PackedSequence):
            movable: Any = leaf
            return movable.to(device, non_blocking=non_blocking)
        return leaf

    return trees.map_leaves(move, batch, (torch.Tensor, np.ndarray, PackedSequence))


def _from_numpy(array: Any) -> torch.Tensor:
    if not (array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
