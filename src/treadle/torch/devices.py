"""Choosing this process's device."""

import os
from typing import Any

import torch

from treadle.core.distributed import local_rank
from treadle.errors import UsageError
from treadle.torch.distributed.control import processes

_PID = os.getpid()
_BUILT_FOR = torch.accelerator.current_accelerator()


def setup() -> torch.device:
    """This process's device. Under `torchrun`, this also joins the process group.

    The device is the accelerator of the process's local rank, or else the CPU.
    """
    device = torch.device("cpu")
    if _BUILT_FOR is not None and torch.accelerator.is_available():
        if (rank := local_rank()) is not None and _BUILT_FOR.type != "mps":
            _choose_device(rank)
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
