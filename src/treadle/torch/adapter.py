"""PyTorch's arrays and generators, as `treadle.core.frameworks.Framework` describes them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, TensorDataset

from treadle.core.distributed import Group
from treadle.core.frameworks import RawArray
from treadle.torch import sharding
from treadle.torch._compat import as_worker as as_worker
from treadle.torch.devices import accelerator_in_use, host_memory
from treadle.torch.devices import one_thread as one_thread
from treadle.torch.devices import reduce as reduce
from treadle.torch.distributed.group import processes
from treadle.torch.loader import read_loader

NAME = "torch"
ARRAY = torch.Tensor

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def seed(value: int) -> None:
    # torch.manual_seed takes a hundred times longer, to reach devices that are not in use.
    torch.default_generator.manual_seed(value)
    if (device := accelerator_in_use()) is not None:
        device.manual_seed(value)


def seed_everything(value: int) -> None:
    torch.manual_seed(value)


@contextmanager
def generators_kept() -> Iterator[None]:
    modules = [torch, *filter(None, [accelerator_in_use()])]
    states = [module.get_rng_state() for module in modules]
    try:
        yield
    finally:
        for module, state in zip(modules, states, strict=True):
            module.set_rng_state(state)


def python_floats(values: NDArray[np.float64]) -> Any:
    if (kind := torch.get_default_dtype()) == torch.float64:
        return values
    return None if kind == torch.float32 else torch.from_numpy(values).to(kind)


def no_gradients() -> AbstractContextManager[object]:
    return torch.no_grad()


def synchronize() -> None:
    if (device := accelerator_in_use()) is not None:
        device.synchronize()


def environment() -> dict[str, Any]:
    return {
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "CPU instructions": torch.backends.cpu.get_cpu_capability(),
        "deterministic kernels": torch.are_deterministic_algorithms_enabled(),
    }


def group() -> Group | None:
    return processes()


def source(data: Any) -> Any:
    return read_loader(data) if isinstance(data, DataLoader) else None


def columns(data: Any) -> Any:
    return tuple(data.tensors) if type(data) is TensorDataset else None


def hold(array: torch.Tensor) -> torch.Tensor:
    return array.detach().clone()


def to_host(array: torch.Tensor) -> torch.Tensor:
    return array.cpu()


def numbers(scalars: Sequence[torch.Tensor]) -> list[Any]:
    kinds: dict[object, list[int]] = defaultdict(list)
    for place, scalar in enumerate(scalars):
        kinds[scalar.dtype, scalar.device].append(place)
    read: list[Any] = [None] * len(scalars)
    for places in kinds.values():
        together = torch.stack([sharding.local(scalars[place]) for place in places])
        for place, number in zip(places, together.tolist(), strict=True):
            read[place] = number
    return read


def to_numpy(array: torch.Tensor) -> NDArray[Any]:
    narrow = array.is_floating_point() and array.dtype not in _NUMPY_FLOATS
    return (array.float() if narrow else array).numpy(force=True)


def take(array: torch.Tensor, indices: NDArray[np.int64]) -> torch.Tensor:
    rows = torch.from_numpy(indices)
    # A blocking copy would wait for all that the device has yet to do.
    return array.index_select(0, rows if array.is_cpu else rows.to(array.device, non_blocking=True))


def stack(arrays: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack(list(arrays))


def identity(array: torch.Tensor) -> Hashable:
    if sharding.is_sharded(array):
        return id(array)  # Addresses differ between processes, and an empty part has none.
    return array.data_ptr(), array.device, array.dtype, array.shape, array.stride()


def parts(array: torch.Tensor) -> list[tuple[tuple[int, ...], Any]] | None:
    if not sharding.is_sharded(array):
        return None
    part, offset = sharding.part(array)
    return [] if part is None else [(offset, part)]


def to_raw(array: torch.Tensor, reuse: NDArray[np.uint8] | None) -> RawArray:
    memory = reuse
    if memory is None or memory.nbytes != array.nbytes:
        memory = host_memory(array.nbytes, pinned=array.is_cuda)
    if array.nbytes:
        torch.from_numpy(memory).view(array.dtype).view(array.shape).copy_(array.detach())
    return RawArray(str(array.dtype).removeprefix("torch."), tuple(array.shape), memory)


def from_raw(raw: RawArray) -> torch.Tensor:
    array = torch.empty(raw.shape, dtype=_dtype(raw.dtype), device="cpu")
    if array.nbytes:
        array.view(-1).view(torch.uint8).numpy()[:] = raw.bytes
    return array


def take_apart(value: Any) -> tuple[str, Any] | None:
    if isinstance(value, torch.dtype):
        return "dtype", str(value).removeprefix("torch.")
    if isinstance(value, torch.device):
        return "device", str(value)
    if isinstance(value, torch.Size):
        return "size", list(value)
    if not isinstance(value, torch.Tensor) or value.layout == torch.strided:
        return None
    layout = str(value.layout).removeprefix("torch.")
    # Coalescing would add up repeated entries, and so change later bits.
    coo = value.detach() if value.is_sparse else value.detach().to_sparse_coo()
    return "sparse", [layout, coo._indices(), coo._values(), list(coo.shape), coo.is_coalesced()]


def put_together(tag: str, parts: Any) -> Any:
    if tag == "sparse":
        layout, indices, values, shape, coalesced = parts
        coo = torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=coalesced, check_invariants=True
        )
        if layout == "sparse_coo":
            return coo
        # Not `getattr`, with which a stored name could make PyTorch import one of its modules.
        return coo.to_sparse(layout=vars(torch)[layout])
    if tag == "dtype":
        return _dtype(parts)
    return torch.device(parts) if tag == "device" else torch.Size(parts)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"This PyTorch has no dtype {name!r}.")
    return dtype
