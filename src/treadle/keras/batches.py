"""Reading a batch as Keras does."""

from typing import Any

import keras
import numpy as np

from treadle.core import frameworks, trees
from treadle.errors import UsageError
from treadle.learners.protocol import MicroBatch, Step

KerasBatch = tuple[Any, Any, Any]
"""The inputs, the targets and the sample weights. The last two may be None."""


def unpack(data: Any) -> KerasBatch:
    """The parts of `x`, `(x, y)` or `(x, y, sample_weight)`, with floats as `fit` casts them."""
    parts = tuple(data) if isinstance(data, tuple | list) and not _is_text(data) else (data,)
    if not 1 <= len(parts) <= 3:
        raise UsageError(
            f"A batch must be x, (x, y) or (x, y, sample_weight), and this one has {len(parts)} "
            "parts. Group several inputs or outputs, as in ((x1, x2), y) or ({'a': x1}, y)."
        )
    x, y, sample_weight = (*map(_arrays, parts), None, None)[:3]
    return x, y, sample_weight


def unpacked(step: Step) -> Step:
    own = [MicroBatch(unpack(m.data), m.samples, m.index, m.position) for m in step.micro_batches]
    # `dataclasses.replace` takes ten times as long, at every step.
    return Step(
        step.number, own, step.count, step.size, step.ends_epoch, step.seeds, step.last_turn
    )


def _arrays(part: Any) -> Any:
    if isinstance(part, np.ndarray):
        return part.astype(keras.config.floatx()) if part.dtype == np.float64 else part
    if _is_text(part):
        return np.array(part)
    if isinstance(part, tuple | list):
        return tuple(map(_arrays, part))
    if hasattr(part, "items"):
        return {key: _arrays(value) for key, value in part.items()}
    if part is None or keras.ops.is_tensor(part):
        return part
    return _arrays(frameworks.to_numpy(part))


def _is_text(part: Any) -> bool:
    return isinstance(part, list) and bool(part) and isinstance(part[0], str | bytes)


def outline(tree: Any) -> Any:
    """`tree` with a text such as `float32 8 3` for each array, from which to build a model."""

    def describe(array: Any) -> str | None:
        if array is None:
            return None
        text = isinstance(array, np.ndarray) and array.dtype.kind in "USO"
        dtype = "string" if text else keras.backend.standardize_dtype(array.dtype)
        return " ".join([dtype, *map(str, array.shape)])

    return trees.map_leaves(describe, tree)


def symbolic(outlined: Any) -> Any:
    """Symbolic tensors for what `outline` described."""

    def tensor(text: str | None) -> Any:
        if text is None:
            return None
        dtype, *shape = text.split()
        return keras.KerasTensor(tuple(map(int, shape)), dtype)

    return trees.map_leaves(tensor, outlined)
