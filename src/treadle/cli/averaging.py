"""The mean of stored arrays, summed in 64 bits and rounded once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.core.frameworks import RawArray
from treadle.errors import UsageError

_CHUNK_BYTES = 1 << 20
_NATIVE = ("float16", "float32", "float64", "complex64", "complex128")


def mean(name: str, arrays: Sequence[RawArray]) -> RawArray:
    """The mean, in the arrays' own type. Integers and booleans are taken from the last."""
    newest = arrays[-1]
    if not newest.dtype.startswith(("float", "bfloat", "complex")):
        return newest
    chunks = [slice(at, at + _CHUNK_BYTES) for at in range(0, len(newest.bytes), _CHUNK_BYTES)]
    # A frozen weight keeps its bits, and needs no memory.
    if all(np.array_equal(a.bytes[c], newest.bytes[c]) for a in arrays[:-1] for c in chunks):
        return newest
    if newest.dtype not in (*_NATIVE, "bfloat16"):
        raise UsageError(f"{name} is {newest.dtype}, which cannot be averaged. Drop --average.")
    result = np.empty_like(newest.bytes)
    with np.errstate(invalid="ignore", over="ignore"):
        for chunk in chunks:
            total = sum(_widened(array.bytes[chunk], array.dtype) for array in arrays)
            result[chunk] = _narrowed(total / len(arrays), newest.dtype).view(np.uint8)
    return RawArray(newest.dtype, newest.shape, result)


def _widened(content: NDArray[np.uint8], dtype: str) -> Any:
    if dtype == "bfloat16":
        # NumPy lacks it. It is the upper half of a float32.
        return (content.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return content.view(dtype).astype(np.result_type(dtype, np.float64))


def _narrowed(values: Any, dtype: str) -> Any:
    if dtype != "bfloat16":
        return values.astype(dtype)
    # To 8 significant bits, ties to even, and to fewer below the least normal number.
    unit = np.maximum(np.frexp(values)[1], -125) - 8
    rounded = np.ldexp(np.rint(np.ldexp(values, -unit)), unit)
    return (rounded.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
