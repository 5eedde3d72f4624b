"""Keras's generator and data sets, and TensorFlow's tensors when it is the back end.

This is a `treadle.core.frameworks.Framework`. JAX and PyTorch have adapters of their own.
"""

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from treadle.core.frameworks import RawArray
from treadle.errors import UsageError

NAME = "keras"

_tensorflow = sys.modules["tensorflow"] if keras.backend.backend() == "tensorflow" else None
ARRAY: Any = _tensorflow.Tensor if _tensorflow else type("NoArray", (), {})


# Keras 2 has none.
_globals = sys.modules.get("keras.src.backend.common.global_state")
_GENERATOR = "global_seed_generator"


def seed(value: int) -> None:
    _exchange(None)


seed_everything = seed


def script_seed() -> int | None:
    """The last seed that was given to `keras.utils.set_random_seed`, which a run never calls."""
    return _globals.get_global_attribute("global_random_seed") if _globals else None


def stateful(obj: Any) -> Any:
    """An object with `state_dict` and `load_state_dict` for one of Keras's, and else None."""
    if _globals is None:
        return None
    from treadle.keras import tracked

    return tracked.stateful(obj)


def generators_kept() -> AbstractContextManager[None]:
    return unseeded_from(None)


@contextmanager
def unseeded_from(generator: Any) -> Iterator[None]:
    """Inside, operations that are given no seed draw from this generator."""
    before = _exchange(generator)
    try:
        yield
    finally:
        _exchange(before)


def _exchange(generator: Any) -> Any:
    """In place of None, Keras makes one when it is needed, seeded from Python's generator."""
    if _globals is None:
        return None
    before = _globals.get_global_attribute(_GENERATOR)
    _globals.set_global_attribute(_GENERATOR, generator)
    return before


def eagerly() -> AbstractContextManager[object]:
    """Inside, TensorFlow's variables are read and written at once, though a graph is being made."""
    return _tensorflow.init_scope() if _tensorflow else nullcontext()


def as_worker(number: int, count: int, seed: int, dataset: Any) -> AbstractContextManager[None]:
    return nullcontext()


def reduce(array: Any) -> None:
    return None


def python_floats(values: NDArray[np.float64]) -> Any:
    kind = keras.backend.floatx()
    return None if kind == "float32" else values.astype(kind)


def one_thread() -> AbstractContextManager[None]:
    return nullcontext()


def no_gradients() -> AbstractContextManager[object]:
    return nullcontext()


def synchronize() -> None:
    """A step on TensorFlow has already waited for its results."""


def environment() -> dict[str, Any]:
    return {"tensorflow": _tensorflow.__version__} if _tensorflow else {}


def group() -> None:
    return None


def source(data: Any) -> None:
    if isinstance(data, keras.utils.Sequence):
        raise UsageError(
            "A PyDataset is no data source. Its items are batches, so write "
            "treadle.Batches(dataset, batch_size=None). Its on_epoch_end is not called."
        )
    if any(kind.__name__ == "DatasetV2" for kind in type(data).__mro__):
        raise UsageError(
            "A tf.data.Dataset is no data source. For a batched one, write "
            "treadle.Stream(lambda epoch: dataset.as_numpy_iterator(), batch_size=None). If "
            "it shuffles, do so inside that function, with seed=epoch."
        )


def columns(data: Any) -> None:
    return None


def hold(array: Any) -> Any:
    return array


def to_host(array: Any) -> Any:
    """A NumPy array, because a tensor cannot become a Python number as other arrays do."""
    return to_numpy(array)


def to_numpy(array: Any) -> NDArray[Any]:
    values = np.asarray(array)
    return values.astype(np.float32) if values.dtype.kind == "V" else values


def take(array: Any, indices: NDArray[np.int64]) -> Any:
    return to_numpy(array)[indices]


def stack(arrays: Sequence[Any]) -> Any:
    return np.stack([to_numpy(array) for array in arrays])


def identity(array: Any) -> Hashable:
    return id(array)


def parts(array: Any) -> None:
    return None


def to_raw(array: Any, reuse: NDArray[np.uint8] | None) -> RawArray:
    values = np.array(array, order="C")
    return RawArray(array.dtype.name, values.shape, values.reshape(-1).view(np.uint8))


def from_raw(raw: RawArray) -> Any:
    return keras.ops.convert_to_tensor(raw.bytes.view(raw.dtype).reshape(raw.shape).copy())


def take_apart(value: Any) -> tuple[str, Any] | None:
    """A tensor's dtype has no name that a checkpoint could record, so it goes as NumPy's."""
    return ("tensor", (to_numpy(value), value.dtype.name)) if isinstance(value, ARRAY) else None


def put_together(tag: str, parts: Any) -> Any:
    return keras.ops.convert_to_tensor(*parts)
