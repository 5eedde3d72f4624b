"""JAX's arrays, as `treadle.core.frameworks.Framework` describes them.

Other libraries import JAX in programs that never use it, so nothing here starts a back end
unless it is handed one of JAX's arrays. For the same reason only the learner reports JAX's
environment.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from treadle.core import trees
from treadle.core.frameworks import Framework, RawArray
from treadle.errors import UsageError
from treadle.jax import _compat, async_dispatch
from treadle.jax.distributed import processes
from treadle.jax.pytrees import is_key
from treadle.jax.sharding import copied, spans_processes
from treadle.learners.predictor import Predictor

_SETTINGS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_num_cpu_devices",
    "jax_platforms",
    "jax_threefry_partitionable",
)

_started_in: int | None = None


def _note_fork() -> None:
    global _started_in
    if _started_in is None and _compat.has_started():
        _started_in = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_fork)


@contextmanager
def _refusing_work() -> Iterator[None]:
    """A forked process lacks JAX's threads, and would wait for them for ever."""
    # A library may have imported a JAX that is too old to have these.
    tracing, execution = (getattr(jax, f"no_{x}", nullcontext) for x in ("tracing", "execution"))
    try:
        with tracing(True), execution(True), jax.transfer_guard("disallow_explicit"):
            yield
    except Exception as error:
        if not any(sign in str(error) for sign in ("no_tracing", "no_execution", "Disallowed")):
            raise
        raise UsageError(
            "A loader worker cannot compute with JAX. Keep the dataset in NumPy arrays and load "
            "it with NumPy, move this work into loss_fn, or use workers=0."
        ) from error


class JaxFramework(Framework):
    NAME = "jax"
    ARRAY = (jax.Array, jax.core.Tracer)

    group = staticmethod(processes)
    synchronize = staticmethod(async_dispatch.synchronize)

    def peak_memory(self) -> int | None:
        devices = jax.local_devices() if _compat.has_started() else []
        found = ((device.memory_stats() or {}).get("peak_bytes_in_use") for device in devices)
        return max(filter(None, found), default=None)

    def python_floats(self, values: NDArray[np.float64]) -> Any:
        return values if jax.dtypes.canonicalize_dtype(float) == np.float64 else None

    def one_thread(self) -> AbstractContextManager[None]:
        return nullcontext() if _started_in in (None, os.getpid()) else _refusing_work()

    def columns(self, data: Any) -> Any:
        # On the host, taking rows compiles nothing and is safe in a worker.
        if not isinstance(data, tuple | dict):
            return None
        given = data.values() if isinstance(data, dict) else data
        if not any(isinstance(column, jax.Array) for column in given):
            return None
        return trees.map_leaves(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, data)

    def hold(self, array: jax.Array) -> jax.Array:
        # An array never changes, but a step may be given its memory.
        if isinstance(array, jax.core.Tracer):
            return array
        return array.copy() if is_key(array) else copied(array)

    def to_host(self, array: jax.Array) -> Any:
        # As NumPy's, with which users' reducers compile nothing.
        return array if is_key(array) or spans_processes(array) else self.to_numpy(array)

    def profile(self, folder: Path) -> AbstractContextManager[object]:
        return jax.profiler.trace(folder)

    def predictor(self, model: Any) -> Any:
        nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
        if nnx is not None and isinstance(model, nnx.Module):
            (copy := nnx.clone(model)).eval()
            return Predictor(copy, jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngState))))
        if equinox is not None and isinstance(model, equinox.Module):
            return Predictor(equinox.nn.inference_mode(model), jax.tree.leaves(model))
        return None

    def to_numpy(self, array: jax.Array) -> NDArray[Any]:
        values = np.array(array)
        native = issubclass(values.dtype.type, np.number | np.bool_)
        return values if native else values.astype(np.float32)

    def take(self, array: jax.Array, indices: NDArray[np.int64]) -> NDArray[Any]:
        return np.asarray(array)[indices]

    def stack(self, arrays: Sequence[jax.Array]) -> NDArray[Any]:
        return np.stack([np.asarray(array) for array in arrays])

    def parts(self, array: jax.Array) -> list[tuple[tuple[int, ...], Any]] | None:
        if not spans_processes(array):
            return None
        return [
            (tuple(axis.start or 0 for axis in shard.index), shard.data)
            for shard in array.addressable_shards
            if shard.replica_id == 0
        ]

    def to_raw(self, array: jax.Array, reuse: NDArray[np.uint8] | None) -> RawArray:
        if reuse is None or reuse.nbytes != array.nbytes:
            reuse = np.empty(array.nbytes, np.uint8)
        whole = reuse.view(array.dtype).reshape(array.shape)
        # Reading the array itself would join its shards in another copy, which JAX then keeps.
        for shard in array.addressable_shards[: 1 if array.is_fully_replicated else None]:
            whole[shard.index] = np.asarray(shard.data)
        return RawArray(array.dtype.name, array.shape, reuse)

    def from_raw(self, raw: RawArray) -> jax.Array:
        return jnp.asarray(raw.bytes.copy().view(jnp.dtype(raw.dtype)).reshape(raw.shape))

    def take_apart(self, value: Any) -> tuple[str, Any] | None:
        if not is_key(value):
            return None
        return "key", [str(jax.random.key_impl(value)), jax.random.key_data(value)]

    def put_together(self, tag: str, parts: Any) -> Any:
        implementation, words = parts
        return jax.random.wrap_key_data(words, impl=implementation)

    def global_settings(self) -> dict[str, Any]:
        return {name: jax.config.values[name] for name in _SETTINGS if name in jax.config.values}

    def apply_global_settings(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)

    def children(self, node: Any) -> list[tuple[str, Any]]:
        pairs = jax.tree_util.tree_leaves_with_path(node, is_leaf=lambda each: each is not node)
        return [(jax.tree_util.keystr(path, simple=True), child) for path, child in pairs if path]


ADAPTER = JaxFramework()
hold, to_host = ADAPTER.hold, ADAPTER.to_host
