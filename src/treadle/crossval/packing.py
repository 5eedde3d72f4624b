"""A fold's result as the bytes of an `.npz` file, with no pickle in it."""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.core import frameworks
from treadle.errors import UsageError
from treadle.metrics.values import MetricValues, plain
from treadle.storage.checkpoint.encoding import decode, encode
from treadle.storage.fs import untrusted


def pack(index: int, result: Any) -> bytes:
    """What `train_fold` returned for fold `index`, as bytes."""
    if not isinstance(result, Mapping):
        raise UsageError(
            f"train_fold must return a dict, such as run.evaluate(test_data), and for fold {index} "
            f"it returned a {type(result).__name__}."
        )
    arrays: dict[str, Any] = {}

    def store(array: NDArray[Any]) -> dict[str, Any]:
        arrays[key := str(len(arrays))] = array
        return {"$": "array", "key": key}

    tree = encode(_simple(result), f"Fold {index}'s result", store)
    file = io.BytesIO()
    np.savez(file, result=np.frombuffer(json.dumps(tree).encode(), np.uint8), **arrays)
    return file.getvalue()


def unpack(content: bytes) -> MetricValues:
    """The reverse of `pack`. Raises ValueError if the bytes are damaged."""
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            # `pack` compresses nothing, and what is compressed could fill the memory.
            if any(entry.compress_type for entry in arrays.zip.infolist()):
                raise ValueError("it is compressed")
            tree = untrusted.loads(arrays["result"].tobytes())
            return MetricValues(decode(tree, lambda reference: arrays[reference["key"]]))
    except Exception as error:  # Damage to a ZIP file surfaces as errors of many types.
        raise ValueError(str(error)) from error


def _simple(value: Any) -> Any:
    """`value` in Python's and NumPy's types, so that reading it needs no framework or device."""
    if isinstance(value, Mapping):
        return {_simple(key): _simple(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_simple, value))
    if not hasattr(value, "__array__"):
        return value
    array = frameworks.to_numpy(value)
    # pandas keeps strings as objects.
    return _simple(array.tolist()) if array.dtype.kind in "OT" and array.ndim else plain(array)
