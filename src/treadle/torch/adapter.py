"""PyTorch's arrays and generators, as `treadle.core.frameworks.Framework` describes them."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, TensorDataset

from treadle.core.frameworks import Framework, RawArray
from treadle.diagnostics.arithmetic import Arithmetic, ArrayList
from treadle.errors import UsageError
from treadle.torch import _compat, devices, lr_scale, sharding, transfers
from treadle.torch.distributed.group import processes
from treadle.torch.loader import read_loader

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_BACKEND_SETTINGS = {
    "cudnn": ("allow_tf32", "benchmark", "deterministic", "enabled"),
    "cudnn.conv": ("fp32_precision",),
    "cudnn.rnn": ("fp32_precision",),
    "cuda.matmul": ("fp32_precision",),
    "mkldnn": ("enabled",),
}


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"This PyTorch has no dtype {name!r}.")
    return dtype


def _settings() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """A getter and a setter for each."""
    return {
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (torch.get_default_device, torch.set_default_device),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        # PyTorch has no getter for this one, so the processor is asked.
        "denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        **{
            f"{path}.{name}": (partial(getattr, owner, name), partial(setattr, owner, name))
            for path, names in _BACKEND_SETTINGS.items()
            for owner in [attrgetter(path)(torch.backends)]
            for name in names
        },
    }


class TorchArithmetic(Arithmetic):
    """Nothing compiles these operations into one, so each takes all arrays at once."""

    def __init__(self, xp: Any, dtype: Any, device: Any) -> None:
        super().__init__(xp, dtype)
        self.device = device

    def vector(self, values: Any) -> Any:
        if isinstance(values, list | tuple) and any(map(torch.is_tensor, values)):
            values = torch.stack([torch.as_tensor(v, device=self.device) for v in values])
        return torch.as_tensor(values, dtype=self.dtype, device=self.device).detach()

    def widened(self, array: Any) -> Any:
        tensor = array if isinstance(array, torch.Tensor) else torch.as_tensor(array)
        tensor = tensor.detach() if tensor.requires_grad else tensor
        tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
        if tensor.dtype in (torch.float32, torch.float64):
            return tensor
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

    def copy_like(self, stored: Any, array: Any) -> Any:
        return self.zeros_like(array).copy_(self.widened(stored))

    def sums(self, arrays: ArrayList) -> Any:
        return self.vector([self.widened(array).sum().real for array in arrays])

    def squares(self, arrays: ArrayList) -> Any:
        # A sparse gradient may name a row twice, and its dense form may be very large.
        parts = [a.coalesce().values() if getattr(a, "is_sparse", False) else a for a in arrays]
        norms = _compat.foreach_norm([*map(self.widened, parts)])
        together = all(norm.device == self.device for norm in norms)
        return self.vector(torch.stack(norms) if together else norms).square()

    def differences(self, first: ArrayList, second: ArrayList) -> ArrayList:
        return list(_compat.foreach_sub([*map(self.widened, first)], [*map(self.widened, second)]))

    def follow(self, means: ArrayList, arrays: ArrayList, rate: float) -> tuple[ArrayList, Any]:
        gaps = self.differences(arrays, means)
        return _compat.foreach_add(list(means), gaps, alpha=rate), self.squares(gaps)


class TorchFramework(Framework):
    NAME = "torch"
    ARRAY = torch.Tensor

    one_thread = staticmethod(devices.one_thread)
    seed = staticmethod(devices.seed)
    generators_kept = staticmethod(devices.generators_kept)
    deterministic = staticmethod(devices.deterministic)
    synchronize = staticmethod(devices.synchronize)
    mark = staticmethod(devices.mark)
    reading_finished = staticmethod(devices.reading_finished)
    peak_memory = staticmethod(devices.peak_memory)
    reduce = staticmethod(transfers.reduce)
    as_worker = staticmethod(_compat.as_worker)
    parts = staticmethod(sharding.parts)
    group = staticmethod(processes)
    no_gradients = torch.no_grad

    def seed_everything(self, value: int) -> None:
        torch.manual_seed(value)

    def python_floats(self, values: NDArray[np.float64]) -> Any:
        if (kind := torch.get_default_dtype()) == torch.float64:
            return values
        return None if kind == torch.float32 else torch.from_numpy(values).to(kind)

    def lr_scaler(
        self, objects: Sequence[Any], scale: float
    ) -> Callable[[], AbstractContextManager[None]] | None:
        found = [each for each in objects if isinstance(each, torch.optim.Optimizer)]
        lr_scale.check_scalable(found)
        return partial(lr_scale.scaled_in_steps, found, scale) if found else None

    def profile(self, folder: Path) -> AbstractContextManager[object]:
        if _compat.is_profiling():  # A second one would crash the process.
            raise UsageError("The script's own torch.profiler is running. Use that or Profile.")
        export = methodcaller("export_chrome_trace", str(folder / "trace.json"))
        return torch.profiler.profile(record_shapes=True, acc_events=True, on_trace_ready=export)

    def environment(self) -> dict[str, Any]:
        return {
            "torch": str(torch.__version__),
            "threads": torch.get_num_threads(),
            "CPU instructions": torch.backends.cpu.get_cpu_capability(),
            **devices.kernel_settings(),
        }

    def source(self, data: Any) -> Any:
        return read_loader(data) if isinstance(data, DataLoader) else None

    def predictor(self, model: Any) -> Any:
        from treadle.torch.predictor import TorchPredictor  # Most programs never need it.

        return TorchPredictor(model) if isinstance(model, torch.nn.Module) else None

    def columns(self, data: Any) -> Any:
        return tuple(data.tensors) if type(data) is TensorDataset else None

    def hold(self, array: torch.Tensor) -> torch.Tensor:
        if sharding.is_sharded(array) and sharding.in_pass.get():
            # A metric is read on one process only, when the others can no longer help.
            array = sharding.whole(array.detach())
        return array.detach().clone()

    def to_host(self, array: torch.Tensor) -> torch.Tensor:
        return array.cpu()

    def numbers(self, scalars: Sequence[torch.Tensor]) -> list[Any]:
        kinds: dict[object, list[int]] = defaultdict(list)
        for place, scalar in enumerate(scalars):
            kinds[scalar.dtype, scalar.device].append(place)
        read: list[Any] = [None] * len(scalars)
        for places in kinds.values():
            together = torch.stack([sharding.local(scalars[place]) for place in places])
            for place, number in zip(places, together.tolist(), strict=True):
                read[place] = number
        return read

    def to_numpy(self, array: torch.Tensor) -> NDArray[Any]:
        narrow = array.is_floating_point() and array.dtype not in _NUMPY_FLOATS
        return (array.float() if narrow else array).numpy(force=True)

    def take(self, array: torch.Tensor, indices: NDArray[np.int64]) -> torch.Tensor:
        rows = torch.from_numpy(indices)
        # A blocking copy would wait for all that the device has yet to do.
        rows = rows if array.is_cpu else rows.to(array.device, non_blocking=True)
        return array.index_select(0, rows)

    def stack(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack(list(arrays))

    def identity(self, array: torch.Tensor) -> Hashable:
        if sharding.is_sharded(array):
            return id(array)  # Addresses differ between processes, and an empty part has none.
        return array.data_ptr(), array.device, array.dtype, array.shape, array.stride()

    def to_raw(self, array: torch.Tensor, reuse: NDArray[np.uint8] | None) -> RawArray:
        memory = reuse
        if memory is None or memory.nbytes != array.nbytes:
            memory = transfers.host_memory(array.nbytes, pinned=array.is_cuda)
        if array.nbytes:
            torch.from_numpy(memory).view(array.dtype).view(array.shape).copy_(array.detach())
        return RawArray(str(array.dtype).removeprefix("torch."), tuple(array.shape), memory)

    def from_raw(self, raw: RawArray) -> torch.Tensor:
        array = torch.empty(raw.shape, dtype=_dtype(raw.dtype), device="cpu")
        if array.nbytes:
            array.view(-1).view(torch.uint8).numpy()[:] = raw.bytes
        return array

    def take_apart(self, value: Any) -> tuple[str, Any] | None:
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
        indices, values = _compat.sparse_indices(coo), _compat.sparse_values(coo)
        return "sparse", [layout, indices, values, list(coo.shape), coo.is_coalesced()]

    def put_together(self, tag: str, parts: Any) -> Any:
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

    def global_settings(self) -> dict[str, Any]:
        values = {}
        for name, (get, _) in _settings().items():
            # The older getters of precision raise once the newer switches have been used.
            with suppress(RuntimeError):
                values[name] = get()
        return values

    def apply_global_settings(self, values: dict[str, Any]) -> None:
        for name, (get, put) in _settings().items():
            # Setting even a default has effects: a default device slows every operation.
            if name in values and (name == "threads" or get() != values[name]):
                put(values[name])

    def is_metric(self, value: Any) -> bool:
        library = sys.modules.get("torchmetrics")
        return library is not None and isinstance(value, (library.Metric, library.MetricCollection))

    def take_metrics(self, name: str, value: Any) -> list[tuple[str, Any]]:
        from treadle.torch import torchmetrics  # It is optional.

        return torchmetrics.take(name, value)

    def arithmetic(self, array: torch.Tensor, dtype: str) -> Arithmetic:
        return TorchArithmetic(torch, getattr(torch, dtype), array.device)


ADAPTER = TorchFramework()
