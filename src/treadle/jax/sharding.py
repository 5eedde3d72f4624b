"""Which devices hold a learner's arrays, and which compute a micro-batch."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from treadle.core import frameworks
from treadle.core.frameworks import LazyArray
from treadle.errors import UsageError
from treadle.jax.pytrees import JaxArrays

T = TypeVar("T")

_DATA_AXES = ("data", "batch")


def spans_processes(array: jax.Array) -> bool:
    """Whether other processes hold parts of the array that this one lacks."""
    return not (array.is_fully_addressable or array.is_fully_replicated)


def copied(array: jax.Array) -> jax.Array:
    """A copy in JAX's own memory, which it can give to a step."""
    if len(array.devices()) > 1:
        return array.copy()
    # Unlike `copy`, this compiles nothing.
    return cast(jax.Array, jax.device_put(array, may_alias=False))


def placed_like(saved: Any, own: jax.Array) -> jax.Array:
    """A copy of `saved` with the type and sharding of `own`. Only this process's part is read."""
    if isinstance(saved, jax.Array) and not saved.is_fully_addressable:
        return saved.copy()
    whole = None if isinstance(saved, LazyArray) else frameworks.to_numpy(saved)

    def part(index: Any) -> Any:
        if whole is not None:
            return np.array(whole[index], own.dtype)
        ranges = [range(length)[axis] for axis, length in zip(index, own.shape, strict=True)]
        box = saved.region([each.start for each in ranges], [len(each) for each in ranges])
        return np.array(frameworks.to_numpy(box), own.dtype)

    return copied(jax.make_array_from_callback(own.shape, own.sharding, part))


def cores() -> int:
    """How many threads XLA is told that it can use on the CPU."""
    for name in ("PJRT_NPROC", "NPROC"):
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Placement:
    """Follows the user's sharding of the parameters, or else copies them to every local device.

    Passes never span processes, so each is free to have micro-batches of any shape, or none.
    `whole` is the sharding of an array that has none of its own, and `local` the same for passes.
    """

    def __init__(self, params: JaxArrays, *, exact: bool) -> None:
        several = [array for array in params if len(array.devices()) > 1]
        self.spans_processes = any(map(spans_processes, several))
        if exact and not all(array.is_fully_replicated for array in several):
            raise UsageError(
                "exact=True needs the whole model on every device: sharded parameters are added "
                "in an order that depends on their number. Leave out exact=True, or the sharding."
            )
        own = [array for array in several if self.spans_processes or array.is_fully_addressable]
        if not all(isinstance(array.sharding, NamedSharding) for array in own):
            raise UsageError("Shard the parameters with jax.sharding.NamedSharding.")
        mesh: Any = own[0].sharding.mesh if own else None  # type: ignore[attr-defined]
        pinned = next((a for a in params if a.committed and len(a.devices()) == 1), None)
        if mesh is not None:
            self.devices = list(mesh.local_devices)
        else:
            self.devices = jax.local_devices() if pinned is None else list(pinned.devices())
        self.accelerated = self.devices[0].platform != "cpu"
        self.exact = exact
        self.local: Sharding
        if exact or len(self.devices) == 1:
            self.local = SingleDeviceSharding(self.devices[0])
        elif mesh is None or self.spans_processes:
            self.local = NamedSharding(Mesh(np.array(self.devices), "data"), PartitionSpec())
        else:
            self.local = NamedSharding(mesh, PartitionSpec())
        self.whole = NamedSharding(mesh, PartitionSpec()) if self.spans_processes else self.local
        self._rows = _by_rows(self.local)
        self._gather = jax.jit(lambda arrays: arrays, out_shardings=self.whole)

    def threads(self) -> int | None:
        """On the CPU, XLA's threads. They decide the bits of a long sum, and cannot be changed."""
        return None if self.accelerated else max(cores(), jax.local_device_count("cpu"))

    def adopt(self, arrays: T) -> T:
        """Copies that nobody else holds, each sharded as it was if that is on the right devices."""
        return cast(T, jax.tree.map(lambda array: copied(self._adopted(array)), arrays))

    def _adopted(self, array: jax.Array) -> jax.Array:
        if array.sharding.device_set == self.whole.device_set and not array.is_fully_replicated:
            return array
        return self.replicated(array if array.is_fully_addressable else array.addressable_data(0))

    def replicated(self, array: jax.Array) -> jax.Array:
        """A value that every process has, as an array that an update can take."""
        if self.whole.is_fully_addressable:
            return jax.device_put(array, self.whole)  # type: ignore[no-any-return]
        copies = [jax.device_put(_on_one(array), device) for device in self.devices]
        return jax.make_array_from_single_device_arrays(array.shape, self.whole, copies)

    def gathered(self, tree: T) -> T:
        """The arrays where this process can compute with them alone. All must call it together."""
        if not self.spans_processes:
            return tree
        return cast(T, jax.device_put(jax.tree.map(_on_one, self._gather(tree)), self.local))

    def devices_for(self, count: int) -> Sequence[Any]:
        """For `exact`, the device of each of `count` micro-batches. None stands for all."""
        if not self.exact or len(self.devices) == 1:
            return [None] * count
        return [self.devices[index % len(self.devices)] for index in range(count)]

    def batch(self, arrays: list[Any], device: Any = None) -> list[Any]:
        """The arrays, split over the data axis where their rows divide evenly."""
        if not self.accelerated:
            # The CPU may read NumPy's memory in place, after a loader has written to it again.
            arrays = [a.copy() if isinstance(a, np.ndarray) else a for a in arrays]
        if device is not None or self._rows is None:
            # A compiled function moves NumPy's arrays itself, and faster.
            target = self.local if device is None else device
            return [jax.device_put(a, target) if isinstance(a, jax.Array) else a for a in arrays]
        rows, parts = self._rows
        even = [np.ndim(array) and len(array) % parts == 0 for array in arrays]
        return list(jax.device_put(arrays, [rows if each else self.local for each in even]))


def _on_one(array: jax.Array) -> jax.Array:
    return array.addressable_data(0)


def _by_rows(local: Sharding) -> tuple[Sharding, int] | None:
    if not isinstance(local, NamedSharding):
        return None
    axis = next((name for name in _DATA_AXES if name in local.mesh.axis_names), None)
    if axis is None:
        return None
    return NamedSharding(local.mesh, PartitionSpec(axis)), local.mesh.shape[axis]
