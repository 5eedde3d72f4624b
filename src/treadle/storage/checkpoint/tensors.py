"""Safetensors files of raw arrays, which need no framework to write or read."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors

from treadle.core.frameworks import RawArray
from treadle.core.progress import measured_by

# PyTorch counts these in pairs, a byte each, and the file counts them singly.
_PAIRS = "float4_e2m1fn_x2"
# A file may hold these as plain bytes too: a single pair, for one, has no shape in the format.
_RARE = {
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu", "F4": _PAIRS,
}  # fmt: skip
_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16",
    "U32": "uint32", "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16",
    "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", **_RARE,
}  # fmt: skip
_KNOWN = frozenset(_DTYPES.values())

ArrayShard = tuple[Sequence[int], RawArray]
"""Where a box begins in the whole array, and its bytes."""


def write(path: Path, arrays: Mapping[str, RawArray]) -> None:
    """Write the arrays. One of a type that the format lacks is written as its bytes."""
    specs = {
        key: safetensors.TensorSpec(
            dtype=raw.dtype if _has_type(raw) else "uint8",
            shape=raw.shape if _has_type(raw) else raw.bytes.shape,
            data_ptr=raw.bytes.ctypes.data,
            data_len=raw.bytes.nbytes,
        )
        for key, raw in arrays.items()
    }
    # The library makes files that only their owner can read. This keeps the user's umask.
    path.touch()
    mode = path.stat().st_mode
    try:
        with measured_by(lambda: max(each.stat().st_mtime_ns for each in path.parent.iterdir())):
            # Transformers refuses a file without this entry.
            safetensors.serialize_file(specs, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        if code is None:
            raise OSError(str(error)) from error
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
    path.chmod(mode)


def _has_type(raw: RawArray) -> bool:
    return raw.dtype in _KNOWN and (raw.dtype != _PAIRS or bool(raw.shape))


def read(path: Path) -> dict[str, RawArray]:
    """Map the file's arrays into memory. Only the parts that are used get read."""
    try:
        # This checks the header. The library's own arrays would need a framework for bfloat16.
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path.name} is not a safetensors file: {error}") from error
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    return {
        key: RawArray(
            *_type_and_shape(entry["dtype"], entry["shape"]),
            content[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]],
        )
        for key, entry in header.items()
    }


def _type_and_shape(code: str, shape: list[int]) -> tuple[str, tuple[int, ...]]:
    if (dtype := _DTYPES.get(code, code)) != _PAIRS:
        return dtype, tuple(shape)
    if shape[-1] % 2:
        raise ValueError(f"4-bit floats must come in pairs along the last axis, unlike {shape}")
    return dtype, (*shape[:-1], shape[-1] // 2)


def pick(
    arrays: Mapping[str, RawArray], key: str, dtype: str, shape: Sequence[int]
) -> RawArray | None:
    """The array that `write` was given, or None unless the file has one of this description."""
    if (found := arrays.get(key)) is None:
        return None
    if (found.dtype, found.shape) == (dtype, tuple(shape)):
        return found
    if dtype in _KNOWN and (dtype not in _RARE.values() or found.bytes.nbytes != math.prod(shape)):
        return None
    count, size = math.prod(shape), found.bytes.nbytes
    fits = size >= count and size % count == 0 if count else size == 0
    return RawArray(dtype, tuple(shape), found.bytes) if fits and found.dtype == "uint8" else None


def region(
    shards: Sequence[ArrayShard], offset: Sequence[int], shape: Sequence[int], dtype: str
) -> RawArray:
    """The box of `shape` that begins at `offset`. Only the bytes inside it are read."""
    if len(shards) == 1 and shards[0][1].shape == tuple(shape):
        return shards[0][1]
    if not all(shape):
        return RawArray(dtype, tuple(shape), np.zeros(0, np.uint8))
    # The bytes of an element are one more axis, so no dtype needs to be known.
    grids = [(start, raw.bytes.reshape(*raw.shape, -1)) for start, raw in shards]
    box = np.zeros((*shape, grids[0][1].shape[-1]), np.uint8)
    for start, grid in grids:
        low = np.maximum(start, offset)
        high = np.minimum(np.add(start, grid.shape[:-1]), np.add(offset, shape))
        if (low < high).all():
            inside = grid[tuple(map(slice, low - start, high - start))]
            box[tuple(map(slice, low - offset, high - offset))] = inside
    return RawArray(dtype, tuple(shape), box.reshape(-1))
