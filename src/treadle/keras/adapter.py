"""Keras's generator and data sets, and TensorFlow's tensors when it is the back end.

This is a `treadle.core.frameworks.Framework`. JAX and PyTorch have adapters of their own.
"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from treadle.core import frameworks
from treadle.core.frameworks import Framework, RawArray
from treadle.data._compat import is_tf_dataset
from treadle.diagnostics.arithmetic import Arithmetic
from treadle.keras import _compat

_tensorflow = sys.modules["tensorflow"] if keras.backend.backend() == "tensorflow" else None


@contextmanager
def unseeded_from(generator: Any) -> Iterator[None]:
    """Inside, operations that are given no seed draw from this generator."""
    before = _compat.swap_global_generator(generator)
    try:
        yield
    finally:
        _compat.swap_global_generator(before)


def eagerly() -> AbstractContextManager[object]:
    """Inside, TensorFlow's variables are read and written at once, though a graph is being made."""
    return _tensorflow.init_scope() if _tensorflow else nullcontext()


class _TensorFlowArithmetic(Arithmetic):
    def __init__(self, tf: Any, dtype: str) -> None:
        super().__init__(tf.experimental.numpy, dtype)
        self._tf = tf

    def cast(self, array: Any, dtype: Any) -> Any:
        return self._tf.cast(array, dtype)

    def widened(self, array: Any) -> Any:
        return super().widened(self._tf.convert_to_tensor(array))

    def vector(self, values: Any) -> Any:
        if isinstance(values, list | tuple):
            return self.xp.stack([self.cast(value, self.dtype) for value in values])
        return self.cast(values, self.dtype)

    def copy_like(self, stored: Any, array: Any) -> Any:
        return self.cast(stored, self.widened(array).dtype)


class KerasFramework(Framework):
    NAME = "keras"
    ARRAY: Any = _tensorflow.Tensor if _tensorflow else type("NoArray", (), {})

    def seed(self, value: int) -> None:
        _compat.swap_global_generator(None)

    def generators_kept(self) -> AbstractContextManager[None]:
        return unseeded_from(None)

    def python_floats(self, values: NDArray[np.float64]) -> Any:
        kind = keras.backend.floatx()
        return None if kind == "float32" else values.astype(kind)

    def profile(self, folder: Path) -> Any:
        if _tensorflow is None:
            return frameworks.named(keras.backend.backend()).profile(folder)
        return _tensorflow.profiler.experimental.Profile(str(folder))

    def deterministic(self) -> AbstractContextManager[object]:
        return _compat.tensorflow_determinism() if _tensorflow else nullcontext()

    def peak_memory(self) -> int | None:
        if _tensorflow is None:
            return None
        config = _tensorflow.config
        gpus = config.list_logical_devices("GPU")
        found = (config.experimental.get_memory_info(gpu.name) for gpu in gpus)
        return max((each["peak"] for each in found), default=None)

    def environment(self) -> dict[str, Any]:
        return {"tensorflow": _tensorflow.__version__} if _tensorflow else {}

    def source(self, data: Any) -> Any:
        # Late, because few programs need them, and the second imports TensorFlow.
        if isinstance(data, keras.utils.Sequence) and _compat.IS_KERAS_3:
            return importlib.import_module("treadle.keras.py_dataset").PyDatasetSource(data)
        if is_tf_dataset(data):
            return importlib.import_module("treadle.keras.tf_data").TFDataSource(data)
        return None

    def to_numpy(self, array: Any) -> NDArray[Any]:
        values = np.asarray(array)
        return values.astype(np.float32) if values.dtype.kind == "V" else values

    def to_raw(self, array: Any, reuse: NDArray[np.uint8] | None) -> RawArray:
        values = np.array(array, order="C")
        return RawArray(array.dtype.name, values.shape, values.reshape(-1).view(np.uint8))

    def from_raw(self, raw: RawArray) -> Any:
        return keras.ops.convert_to_tensor(raw.bytes.view(raw.dtype).reshape(raw.shape).copy())

    def take_apart(self, value: Any) -> tuple[str, Any] | None:
        """A tensor's dtype has no name that a checkpoint could record, so it goes as NumPy's."""
        if not isinstance(value, self.ARRAY):
            return None
        return "tensor", (self.to_numpy(value), value.dtype.name)

    def put_together(self, tag: str, parts: Any) -> Any:
        return keras.ops.convert_to_tensor(*parts)

    def global_settings(self) -> dict[str, Any]:
        return {"floatx": keras.config.floatx(), "policy": keras.config.dtype_policy().name}

    def apply_global_settings(self, values: dict[str, Any]) -> None:
        keras.config.set_floatx(values["floatx"])
        keras.config.set_dtype_policy(values["policy"])

    def arithmetic(self, array: Any, dtype: str) -> Arithmetic:
        return _TensorFlowArithmetic(sys.modules["tensorflow"], dtype)


ADAPTER = KerasFramework()
to_numpy = ADAPTER.to_numpy
