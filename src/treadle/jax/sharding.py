"""Which devices hold a learner's arrays, and which compute a micro-batch."""

import functools
import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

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
    """A copy in JAX's own memory, which it can give to a step. Unlike `copy`, it is local."""
    if not isinstance(array.sharding, NamedSharding):
        return cast(jax.Array, jax.device_put(array, may_alias=False))
    with jax.ensure_compile_time_eval():
        parts = [jax.device_put(shard.data, may_alias=False) for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)


def placed_like(saved: Any, own: jax.Array) -> jax.Array:
    """A copy of `saved` with the type and sharding of `own`. Only this process's part is read."""
    if isinstance(saved, jax.Array) and spans_processes(saved):
        return copied(jax.device_put(saved, own.sharding))
    whole = None if isinstance(saved, LazyArray) else frameworks.to_numpy(saved)

    def part(index: Any) -> Any:
        if whole is not None:
            return np.array(whole[index], own.dtype)
        ranges = [range(length)[axis] for axis, length in zip(index, own.shape, strict=True)]
        box = saved.region([each.start for each in ranges], [len(each) for each in ranges])
        return np.array(frameworks.to_numpy(box), own.dtype)

    return copied(jax.make_array_from_callback(own.shape, own.sharding, part)).block_until_ready()


def cores() -> int:
    """How many threads XLA is told that it can use on the CPU."""
    for name in ("PJRT_NPROC", "NPROC"):
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def chosen_mesh(arrays: JaxArrays, given: Any) -> Mesh | None:
    """The mesh that was given, else the one that the arrays are on, else the one that is set."""
    if not isinstance(given, Mesh | None):
        raise UsageError(
            f"mesh must be a jax.sharding.Mesh, as jax.make_mesh gives, not {given!r}."
        )
    shardings: list[Any] = [array.sharding for array in arrays if len(array.devices()) > 1]
    if not all(isinstance(each, NamedSharding) for each in shardings):
        raise UsageError("Shard the parameters with jax.sharding.NamedSharding.")
    split = [each.mesh for each in shardings if not each.is_fully_replicated]
    found = [given, *split, *(each.mesh for each in shardings), jax.sharding.get_mesh()]
    mesh = next((each for each in found if each is not None and not each.empty), None)
    if mesh is None:
        return None
    for other in split:
        if [*other.devices.flat] != [*mesh.devices.flat]:
            raise UsageError(
                f"A parameter is sharded on {other}, whose devices or their order are not those of "
                f"{mesh}. Use one mesh for all."
            )
    processes = {device.process_index for device in mesh.devices.flat}
    if processes != {jax.process_index()} and len(processes) < jax.process_count():
        raise UsageError(
            f"The mesh has devices of {len(processes)} of the {jax.process_count()} processes. "
            "Make it of all jax.devices()."
        )
    return cast(Mesh, mesh)


class Placement:
    """On the user's mesh, or else on every local device. With `exact`, on one device.

    If it `is_global`, all processes run one program together. Otherwise passes never span
    processes, so each is free to have micro-batches of any shape, or none. `whole` is the sharding
    of an array that has none of its own.
    """

    def __init__(
        self, params: JaxArrays, mesh: Mesh | None, batch_spec: Any = None, *, exact: bool = False
    ) -> None:
        if exact and not all(array.is_fully_replicated for array in params):
            raise UsageError(
                "exact=True needs the whole model on every device: sharded parameters are added "
                "in an order that depends on their number. Leave out exact=True, or the sharding."
            )
        self.mesh, self.batch_spec, self.exact = mesh, batch_spec, exact
        pinned = next((a for a in params if a.committed and len(a.devices()) == 1), None)
        if mesh is not None:
            self.devices = list(mesh.local_devices)
        else:
            self.devices = jax.local_devices() if pinned is None else list(pinned.devices())
        self.accelerated = self.devices[0].platform != "cpu"
        self.whole: Sharding
        if exact or (mesh is None and len(self.devices) == 1):
            self.whole = self._alone(self.devices[0])
        else:
            self.whole = NamedSharding(
                mesh or Mesh(np.array(self.devices), "data"), PartitionSpec()
            )
        self.is_global = not self.whole.is_fully_addressable
        self._splits = len(self.whole.device_set) > 1
        names = ("data",) if mesh is None else mesh.axis_names
        default = PartitionSpec(*[name for name in _DATA_AXES if name in names][:1])
        self.specs, self.spec_tree = _checked_specs(
            default if batch_spec is None else batch_spec, names
        )
        self._fitted = functools.lru_cache(maxsize=256)(self._fit)
        self.held_rows = functools.lru_cache(maxsize=256)(self._held_rows)

    def _alone(self, device: Any) -> Sharding:
        """With a mesh, its axes are still there for a loss that names them."""
        if (mesh := self.mesh) is None:
            return cast(Sharding, jax.sharding.make_single_device_sharding(device))
        one = np.full((1,) * mesh.devices.ndim, device)
        return NamedSharding(Mesh(one, mesh.axis_names, mesh.axis_types), PartitionSpec())

    def tracing(self) -> AbstractContextManager[object]:
        """Around a trace of the user's code, so that it can name the mesh's axes."""
        if self.mesh is None or not isinstance(self.whole, NamedSharding):
            return nullcontext()
        return jax.sharding.use_abstract_mesh(self.whole.mesh.abstract_mesh)

    def computing(self) -> AbstractContextManager[object]:
        """Around all work. A mesh that the script has set admits no program for one device."""
        return jax.set_mesh(None) if self.exact and self.mesh is not None else nullcontext()

    def threads(self) -> int | None:
        """On the CPU, XLA's threads. They decide the bits of a long sum, and cannot be changed."""
        return None if self.accelerated else max(cores(), jax.local_device_count("cpu"))

    def adopt(self, arrays: T) -> T:
        """Copies that nobody else holds, each sharded as it was if that is on the right devices."""
        return cast(T, jax.tree.map(lambda array: copied(self._adopted(array)), arrays))

    def _adopted(self, array: jax.Array) -> jax.Array:
        if array.sharding.device_set == self.whole.device_set and not array.is_fully_replicated:
            return array
        if not array.is_fully_replicated:
            return cast(jax.Array, jax.device_put(array, self.whole))
        # Given a sharding over several processes, `device_put` would compare all their values.
        copies = [
            jax.device_put(array.addressable_data(0), d) for d in self.whole.addressable_devices
        ]
        return jax.make_array_from_single_device_arrays(array.shape, self.whole, copies)

    def places_for(self, count: int) -> Sequence[Sharding | None]:
        """For `exact`, the device of each of `count` micro-batches. None stands for `whole`."""
        if not self.exact or len(self.devices) == 1:
            return [None] * count
        return [self._alone(self.devices[index % len(self.devices)]) for index in range(count)]

    def batch(
        self,
        arrays: list[Any],
        specs: Sequence[PartitionSpec],
        place: Sharding | None = None,
        part: tuple[int, int] | None = None,
    ) -> list[Any]:
        """The arrays, each split by its spec. Given a `part`, they are only some of the rows.

        That is the first of those rows, and the number of all.
        """
        if not self.accelerated:
            # The CPU may read NumPy's memory in place, after a loader has written to it again.
            arrays = [a.copy() if isinstance(a, np.ndarray) else a for a in arrays]
        if not self._splits:
            # A compiled function moves NumPy's arrays itself, and faster.
            target = self.whole if place is None else place
            return [jax.device_put(a, target) if isinstance(a, jax.Array) else a for a in arrays]
        pairs = zip(arrays, specs, strict=False)
        if self.is_global:
            return [self._global(array, spec, part) for array, spec in pairs]
        return list(jax.device_put(arrays, [self._fitted(s, np.shape(a)) for a, s in pairs]))

    def _global(self, array: Any, spec: PartitionSpec, part: tuple[int, int] | None) -> Any:
        """Each of this process's devices takes its own piece, so nothing is sent."""
        if not np.ndim(array) and not isinstance(array, jax.Array):
            return array
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return jax.device_put(array, self._fitted(spec, array.shape))
        values = np.asarray(array)
        first, shape = (
            (0, values.shape) if part is None else (part[0], (part[1], *values.shape[1:]))
        )

        def piece(index: Any) -> Any:
            if part is None:
                return values[index]
            start, stop, _ = index[0].indices(shape[0])
            return values[slice(start - first, stop - first), *index[1:]]

        return jax.make_array_from_callback(shape, self._fitted(spec, shape), piece)

    def _fit(self, spec: PartitionSpec, shape: tuple[int, ...]) -> Sharding:
        """The spec, without the axes that an array lacks or that do not divide evenly."""
        mesh = cast(NamedSharding, self.whole).mesh
        parts = [math.prod(mesh.shape[name] for name in _names(entry)) for entry in spec]
        kept = [e if n % p == 0 else None for e, p, n in zip(spec, parts, shape, strict=False)]
        return NamedSharding(mesh, PartitionSpec(*kept))

    def _held_rows(self, samples: int) -> range:
        """Those of a micro-batch's rows that this process's devices get."""
        shardings = [self._fitted(spec, (samples,)) for spec in self.specs]
        maps = [each.addressable_devices_indices_map((samples,)) for each in shardings]
        held = [range(samples)[index[0]] for each in maps for index in each.values() if index]
        return range(min(rows.start for rows in held), max(rows.stop for rows in held))


def _names(entry: Any) -> tuple[Any, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _checked_specs(given: Any, axes: Sequence[Any]) -> tuple[list[PartitionSpec], Any]:
    specs, tree = jax.tree.flatten(given, lambda node: node is None)
    specs = [PartitionSpec() if spec is None else spec for spec in specs]
    if not specs or not all(isinstance(spec, PartitionSpec) for spec in specs):
        raise UsageError(
            "batch_spec must be a PartitionSpec, as in jax.P('data'), or a tree of them in the "
            f"batch's form, not {given!r}."
        )
    for name in (name for spec in specs for entry in spec for name in _names(entry)):
        if name not in axes:
            raise UsageError(
                f"batch_spec names the axis {name!r}, and there is only "
                f"{', '.join(map(repr, axes))}. Pass a mesh= that has it."
            )
    return specs, tree
