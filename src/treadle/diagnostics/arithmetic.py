"""The few array operations that diagnostics need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from treadle.core import frameworks

ArrayList = Sequence[Any]

_ADAPTERS = {"torch": "torch", "tensorflow": "keras"}
"""The libraries whose arrays need operations of their own, and the adapters that have those."""


@dataclass(eq=False)
class Arithmetic:
    """For NumPy and `jax.numpy`. Sums come as vectors of `dtype`, with one entry per array."""

    xp: Any
    dtype: Any

    def vector(self, values: Any) -> Any:
        """From a vector, or from a list of numbers and scalar arrays."""
        return self.xp.asarray(values, self.dtype)

    def widened(self, array: Any) -> Any:
        """Dense and in 32 bits or more. In 16, squares overflow and small steps round away."""
        narrow = not any(kind in str(array.dtype) for kind in ("float32", "float64", "complex"))
        return self.cast(array, "float32") if narrow else self.xp.asarray(array)

    def zeros_like(self, array: Any) -> Any:
        return self.xp.zeros_like(self.widened(array))

    def copy_like(self, stored: Any, array: Any) -> Any:
        """The values of `stored`, in the dtype and the place of `zeros_like(array)`."""
        zeros = self.zeros_like(array)
        return zeros + self.xp.asarray(stored, zeros.dtype)

    def sums(self, arrays: ArrayList) -> Any:
        return self.vector([self.xp.sum(self.xp.real(self.widened(a))) for a in arrays])

    def squares(self, arrays: ArrayList) -> Any:
        """Squared L2 norms."""
        return self.vector([self.xp.sum(abs(self.widened(a)) ** 2) for a in arrays])

    def differences(self, first: ArrayList, second: ArrayList) -> ArrayList:
        return [self.widened(a) - self.widened(b) for a, b in zip(first, second, strict=True)]

    def follow(self, means: ArrayList, arrays: ArrayList, rate: float) -> tuple[ArrayList, Any]:
        """Each mean moved by `rate` of the way to its array, and how far that was, squared."""
        gaps = self.differences(arrays, means)
        moved = [self.cast(m + rate * gap, m.dtype) for m, gap in zip(means, gaps, strict=True)]
        return moved, self.squares(gaps)

    def cast(self, array: Any, dtype: Any) -> Any:
        return self.xp.asarray(array, dtype)


def arithmetic_for(arrays: Iterable[Any]) -> Arithmetic:
    """That of the first array which is not NumPy's, in 64 bits if any array has them."""
    arrays = list(arrays)
    wide = any(kind in str(a.dtype) for a in arrays for kind in ("float64", "complex128"))
    dtype = "float64" if wide else "float32"
    first: Any = next((a for a in arrays if not isinstance(a, np.ndarray | np.generic)), None)
    if first is None:
        return Arithmetic(np, dtype)
    if (adapter := _ADAPTERS.get(library(first))) is not None:
        return cast(Arithmetic, frameworks.named(adapter).arithmetic(first, dtype))
    return Arithmetic(first.__array_namespace__(), dtype)


def library(value: Any) -> str:
    """The package that defines an array's type, or the type that it derives from."""
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    return next((p for p in packages if p in ("keras", "torch", "tensorflow")), packages[0])
