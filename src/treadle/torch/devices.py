"""This process's device: choosing it, moving data to and from it, and making it repeatable."""

import functools
import mmap
import os
import weakref
from abc import ABC
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np
import torch
import torch.utils.deterministic
from numpy.typing import NDArray
from torch.nn.utils.rnn import PackedSequence

from treadle.core import trees
from treadle.core.distributed import local_rank
from treadle.errors import UsageError
from treadle.torch._compat import patched
from treadle.torch.distributed.group import processes

_PID = os.getpid()
_BUILT_FOR = torch.accelerator.current_accelerator()


def setup() -> torch.device:
    """This process's device. Under `torchrun`, this also joins the process group.

    The device is the accelerator of the process's local rank, or else the CPU.
    """
    device = torch.device("cpu")
    if _BUILT_FOR is not None and torch.accelerator.is_available():
        if (rank := local_rank()) is not None and _BUILT_FOR.type != "mps":
            if rank >= (count := torch.accelerator.device_count()):
                raise UsageError(
                    f"Process {rank} of this machine has no device: there are {count}. "
                    f"Start torchrun with --nproc-per-node {count}."
                )
            torch.accelerator.set_device_index(rank)
        device = torch.device(_BUILT_FOR.type, torch.accelerator.current_device_index())
    processes()
    return device


def accelerator_in_use() -> Any:
    """The module, such as `torch.cuda`, of an accelerator that this process has started."""
    if _BUILT_FOR is None:
        return None
    module = torch.get_device_module(_BUILT_FOR)
    if hasattr(module, "is_initialized"):
        # This is False in a forked loader worker, which must not touch the device.
        return module if module.is_initialized() else None
    return module if module.is_available() and os.getpid() == _PID else None


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@contextmanager
def deterministic() -> Iterator[None]:
    """Deterministic kernels on one thread, with everything put back afterwards.

    The thread count changes the bits of a sum, and `torchrun` sets it by the process count.
    """
    with one_thread(), ExitStack() as stack:
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)
        stack.enter_context(patched(torch.backends.cudnn, "benchmark", False))
        # Filling every new tensor costs time, and helps only code that reads what it never wrote.
        stack.enter_context(patched(torch.utils.deterministic, "fill_uninitialized_memory", False))
        if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            stack.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
        yield


_LEAST_PINNED_BYTES = 1 << 20
_ALIGNMENT = 64


class _SelfMoving(ABC):  # noqa: B024
    """Any value with a method `to`, also a dataclass or a mapping.

    Transformers' batches are plain mappings, whose own `to` would leave NumPy's arrays behind.
    """

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        plain = str(kind.__module__).startswith("transformers.")
        return callable(getattr(kind, "to", None)) and not plain


_ATOMS = (torch.Tensor, np.ndarray, _SelfMoving)


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch` with its arrays as tensors on `device`. A value with a `to` is asked to move."""

    def move(leaf: Any) -> Any:
        if type(leaf) is torch.Tensor and leaf.device == device:
            return leaf
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc":
            leaf = _from_numpy(np.asarray(leaf))
            if device.type == "cpu":
                return leaf
        if not isinstance(leaf, torch.Tensor | PackedSequence):
            moved = cast(Any, leaf).to(device) if isinstance(leaf, _SelfMoving) else None
            return leaf if moved is None else moved
        if device.type == "cuda" and _is_dense_on_host(leaf):
            return _uploaded(leaf, device)
        # A copy to the host must be finished before it is read.
        return cast(Any, leaf).to(device, non_blocking=device.type == "cuda")

    return trees.map_leaves(move, batch, _ATOMS)


def reduce(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """For `pickle`: a dense tensor's own elements as one buffer, with their order in memory."""
    if not _is_dense_on_host(tensor) or tensor.is_quantized or vars(tensor):
        return None
    tensor = tensor.resolve_conj().resolve_neg()
    order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    if not tensor.permute(order).is_contiguous():
        tensor = tensor.contiguous()
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return _rebuilt, (flat.view(torch.uint8).numpy(), tensor.dtype, tensor.shape, tensor.stride())


def _rebuilt(memory: Any, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    if not len(memory):
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.from_numpy(memory)
    # Some kernels give other bits at another alignment than that of PyTorch's own memory.
    flat = flat.clone() if flat.data_ptr() % _ALIGNMENT else flat
    return flat.view(dtype).as_strided(shape, strides)


def _from_numpy(array: Any) -> torch.Tensor:
    if not (array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _is_dense_on_host(leaf: Any) -> bool:
    if type(leaf) is not torch.Tensor or leaf.is_nested or leaf.requires_grad:
        return False
    return leaf.is_cpu and leaf.layout == torch.strided


def _uploaded(tensor: Any, device: torch.device) -> torch.Tensor:
    """The host is ahead of the device, so on a side stream this overlaps the passes before it."""
    side, computing = _side_stream(device), torch.cuda.current_stream(device)
    # Always a copy: the loader may use its own memory again while the transfer is under way.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    with torch.cuda.stream(side):
        moved = pinned.to(device, non_blocking=True)
    computing.wait_stream(side)
    # Its memory belongs to the side stream, which must not use it again too early.
    moved.record_stream(computing)
    return moved


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def host_memory(size: int, *, pinned: bool) -> NDArray[np.uint8]:
    """Memory for a snapshot. A GPU copies into pinned memory several times faster."""
    if not pinned or size < _LEAST_PINNED_BYTES:
        return np.empty(size, np.uint8)
    # PyTorch's own pinned memory is rounded up to a power of two, and never given back.
    pages = mmap.mmap(-1, size)
    memory = np.frombuffer(pages, np.uint8)
    address = memory.ctypes.data
    if code := int(torch.cuda.cudart().cudaHostRegister(address, size, 1)):
        raise MemoryError(
            f"Could not pin {size:,} bytes for a checkpoint (CUDA error {code}). A save needs host "
            "memory for one copy of the state."
        )
    weakref.finalize(memory, _unpin, address, os.getpid(), pages).atexit = False
    return memory


def _unpin(address: int, owner: int, pages: mmap.mmap) -> None:
    """`pages` is passed so that it stays mapped until then. A loader worker leaves CUDA alone."""
    if os.getpid() == owner:
        torch.cuda.cudart().cudaHostUnregister(address)
