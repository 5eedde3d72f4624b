"""The few array operations that diagnostics need, for each library's arrays.

A library is taken from `sys.modules`, where it must be if one of its arrays is here.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from treadle.diagnostics.leaves import library

ArrayList = Sequence[Any]


class Arithmetic:
    """For NumPy and `jax.numpy`. Sums come as vectors of `dtype`, with one entry per array."""

    def __init__(self, xp: Any, dtype: Any) -> None:
        self.xp = xp
        self.dtype = dtype

    def vector(self, values: Any) -> Any:
        """From a vector, or from a list of numbers and scalar arrays."""
        return self.xp.asarray(values, self.dtype)

    def joined(self, vectors: ArrayList) -> Any:
        return self.xp.concat(list(vectors), axis=0)

    def total(self, vector: Any) -> Any:
        return self.xp.sum(vector)

    def finite(self, vector: Any) -> Any:
        return self.xp.isfinite(vector)

    def widened(self, array: Any) -> Any:
        """Dense and in 32 bits or more. In 16, squares overflow and small steps round away."""
        narrow = not any(kind in str(array.dtype) for kind in ("float32", "float64", "complex"))
        return self.xp.asarray(array, "float32" if narrow else None)

    def zeros_like(self, array: Any) -> Any:
        return self.xp.zeros_like(self.widened(array))

    def copy_like(self, stored: Any, array: Any) -> Any:
        """The values of `stored`, in the dtype and the place of `zeros_like(array)`."""
        zeros = self.zeros_like(array)
        return zeros + self.xp.asarray(stored, zeros.dtype)

    def sums(self, arrays: ArrayList) -> Any:
        return self.vector([self.total(self.xp.real(self.widened(a))) for a in arrays])

    def squares(self, arrays: ArrayList) -> Any:
        """Squared L2 norms."""
        return self.vector([self.total(abs(self.widened(a)) ** 2) for a in arrays])

    def differences(self, first: ArrayList, second: ArrayList) -> ArrayList:
        return [self.widened(a) - self.widened(b) for a, b in zip(first, second, strict=True)]

    def follow(self, means: ArrayList, arrays: ArrayList, rate: float) -> tuple[ArrayList, Any]:
        """Each mean moved by `rate` of the way to its array, and how far that was, squared."""
        gaps = self.differences(arrays, means)
        moved = [self.cast(m + rate * gap, m.dtype) for m, gap in zip(means, gaps, strict=True)]
        return moved, self.squares(gaps)

    def cast(self, array: Any, dtype: Any) -> Any:
        return self.xp.asarray(array, dtype)


class TensorFlow(Arithmetic):
    def vector(self, values: Any) -> Any:
        if isinstance(values, list | tuple):
            return self.xp.stack([self.cast(value, self.dtype) for value in values])
        return self.cast(values, self.dtype)

    def total(self, vector: Any) -> Any:
        return self.xp.reduce_sum(vector)

    def finite(self, vector: Any) -> Any:
        return self.xp.math.is_finite(vector)

    def widened(self, array: Any) -> Any:
        dense = self.xp.convert_to_tensor(array)
        wide = dense.dtype.is_complex or dense.dtype == self.xp.float64
        return dense if wide else self.cast(dense, self.xp.float32)

    def copy_like(self, stored: Any, array: Any) -> Any:
        return self.cast(stored, self.widened(array).dtype)

    def sums(self, arrays: ArrayList) -> Any:
        return self.vector([self.total(self.xp.math.real(self.widened(a))) for a in arrays])

    def cast(self, array: Any, dtype: Any) -> Any:
        return self.xp.cast(array, dtype)


class PyTorch(Arithmetic):
    """Nothing compiles these operations into one, so each takes all arrays at once."""

    def __init__(self, xp: Any, dtype: Any, device: Any) -> None:
        super().__init__(xp, dtype)
        self.device = device

    def vector(self, values: Any) -> Any:
        torch = self.xp
        if isinstance(values, list | tuple) and any(map(torch.is_tensor, values)):
            values = torch.stack([torch.as_tensor(v, device=self.device) for v in values])
        return torch.as_tensor(values, dtype=self.dtype, device=self.device).detach()

    def widened(self, array: Any) -> Any:
        torch = self.xp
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
        norms = self.xp._foreach_norm([*map(self.widened, parts)])
        together = all(norm.device == self.device for norm in norms)
        return self.vector(self.xp.stack(norms) if together else norms).square()

    def differences(self, first: ArrayList, second: ArrayList) -> ArrayList:
        return list(self.xp._foreach_sub([*map(self.widened, first)], [*map(self.widened, second)]))

    def follow(self, means: ArrayList, arrays: ArrayList, rate: float) -> tuple[ArrayList, Any]:
        gaps = self.differences(arrays, means)
        return self.xp._foreach_add(list(means), gaps, alpha=rate), self.squares(gaps)


def arithmetic_for(arrays: Iterable[Any]) -> Arithmetic:
    """That of the first array which is not NumPy's, in 64 bits if any array has them."""
    arrays = list(arrays)
    wide = any(kind in str(a.dtype) for a in arrays for kind in ("float64", "complex128"))
    dtype = "float64" if wide else "float32"
    first: Any = next((a for a in arrays if not isinstance(a, np.ndarray | np.generic)), None)
    if first is None:
        return Arithmetic(np, dtype)
    if library(first) == "torch":
        torch = sys.modules["torch"]
        return PyTorch(torch, getattr(torch, dtype), first.device)
    if library(first) == "tensorflow":
        return TensorFlow(sys.modules["tensorflow"], dtype)
    return Arithmetic(first.__array_namespace__(), dtype)
