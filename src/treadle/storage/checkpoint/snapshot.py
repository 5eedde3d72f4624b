"""Copying a run's state, so that it can be written while training goes on."""

import functools
import hashlib
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from treadle.core import frameworks
from treadle.core.distributed import Group
from treadle.core.frameworks import RawArray
from treadle.core.progress import made_progress
from treadle.errors import UsageError
from treadle.storage.checkpoint import manifest
from treadle.storage.checkpoint.encoding import encode
from treadle.storage.checkpoint.schema import FileEntry

StagingBuffers = dict[tuple[str, str], NDArray[np.uint8]]
"""Host memory by file and key. Copying into memory that is kept is several times faster."""

BeforeCommit = Callable[[Mapping[str, FileEntry]], Mapping[str, FileEntry]]
"""Gets the manifest's entries for a checkpoint's own files, and returns those for shared ones."""

# Below this, a file of their own would save nothing worth an incomplete `model.safetensors`.
_LEAST_FROZEN_BYTES = 1 << 16

# By dtype, the whole number that is as wide as one of its floats, and the bits of the exponent.
_EXPONENTS = {
    "float16": ("u2", 0x7C00),
    "bfloat16": ("u2", 0x7F80),
    "float32": ("u4", 0x7F80_0000),
    "complex64": ("u4", 0x7F80_0000),
    "float64": ("u8", 0x7FF << 52),
}
_BLOCK = 1 << 16


class Snapshot(Struct, frozen=True):
    """A checkpoint in memory. `frozen` names this process's shared file, if it has one."""

    fields: dict[str, Any]
    files: dict[str, dict[str, RawArray]]
    frozen: str | None

    def own_files(self) -> dict[str, dict[str, RawArray]]:
        return {name: arrays for name, arrays in self.files.items() if name != self.frozen}


def frozen_file(weights: Mapping[str, Any], frozen: Mapping[str, str], rank: int) -> str | None:
    """The name under which a process keeps what it stores of these frozen weights.

    It changes when they do, or when the process holds other parts of them.
    """
    if sum(weights[name].nbytes for name in frozen) < _LEAST_FROZEN_BYTES:
        return None
    described: list[tuple[Any, ...]] = []
    for name in frozen:
        array, parts = weights[name], _parts(weights[name])
        if parts or (parts is None and rank == 0):
            boxes = [(offset, part.shape) for offset, part in parts or ()]
            described.append((name, str(array.dtype), array.shape, *boxes))
    marks = {name: frozen[name] for name, *_ in described}
    digest = hashlib.sha256(json.dumps([described, marks]).encode()).hexdigest()
    return f"{manifest.FROZEN}/{digest[:32]}.safetensors" if described else None


def count_not_finite(files: Mapping[str, Mapping[str, RawArray]], fields: Mapping[str, Any]) -> int:
    """How many trained arrays hold a NaN or an infinity. With no weights, all state counts."""
    own = [name for name in files if manifest.OWN_FILE.fullmatch(name)]
    if fields["weights"]:
        named = (pair for name in own if name != manifest.STATE for pair in files[name].items())
        return sum(_has_diverged(raw) for key, raw in named if not key.startswith("#"))
    plain = json.dumps([fields.get(name) for name in ("learner", "tracked", "inventory")])
    arrays = (raw for name in own for raw in files[name].values())
    return plain.count('{"$": "float"') + sum(map(_has_diverged, arrays))


def _has_diverged(raw: RawArray) -> bool:
    if raw.dtype not in _EXPONENTS:
        return False
    kind, bits = _EXPONENTS[raw.dtype]
    words = raw.bytes.view(kind)
    blocks = (words[start : start + _BLOCK] for start in range(0, len(words), _BLOCK))
    return any((block & bits == bits).any() for block in blocks)


def take(
    fields: Mapping[str, Any],
    weights: Mapping[str, Any],
    frozen: Container[str],
    shared: str | None,
    buffers: StagingBuffers,
    on_disk: Container[str],
    group: Group,
) -> Snapshot:
    """Copy `fields` and `weights`. The `frozen` ones go to `shared`, this process's `frozen_file`.

    If that is `on_disk`, they are only referred to. Each process of `group` copies its parts of
    sharded arrays, and the main one all the rest.
    """
    copier = _Copier(buffers, on_disk, group.rank)
    encoded_weights = {}
    for name, value in weights.items():
        file = shared if shared and name in frozen else manifest.MODEL
        whole = frameworks.is_array(value)
        store = functools.partial(copier.weight, file, name) if whole else copier.state
        encoded_weights[name] = encode(value, f"The weight {name!r}", store)
    encoded = {name: encode(value, name, copier.state) for name, value in fields.items()}
    buffers.clear()
    buffers.update(
        ((file, key), raw.bytes)
        for file, arrays in copier.files.items()
        if file != shared
        for key, raw in arrays.items()
    )
    shards: dict[str, list[Any]] = defaultdict(list)
    for key, part in (pair for own in group.gather(copier.parts) for pair in own):
        shards[key].append(part)
    for key, size in copier.sharded_sizes.items():
        if sum(math.prod(part["shape"]) for part in shards[key]) != size:
            raise UsageError(
                "A sharded array is in the state of a run whose learner is not sharded, so only "
                "a part of it would be saved. Put its module inside the learner's model."
            )
    files = dict(copier.files) if group.rank else {manifest.MODEL: {}, **copier.files}
    return Snapshot({**encoded, "weights": encoded_weights, "shards": shards}, files, shared)


class _Copier:
    """Gives each array its place in a file, and copies it."""

    def __init__(self, buffers: StagingBuffers, on_disk: Container[str], rank: int) -> None:
        self.files: dict[str, dict[str, RawArray]] = defaultdict(dict)
        self.parts: list[tuple[str, dict[str, Any]]] = []
        self.sharded_sizes: dict[str, int] = {}
        self._buffers = buffers
        self._on_disk = on_disk
        self._rank = rank
        self._tied: dict[Hashable, tuple[Any, dict[str, Any]]] = {}
        self._keys: set[str] = set()
        self._counters = (itertools.count(), itertools.count())

    def state(self, array: Any) -> dict[str, Any]:
        # Counted apart, so that sharded arrays get the same keys on every process.
        sharded = _parts(array) is not None
        return self._copy(manifest.STATE, "#" * sharded + str(next(self._counters[sharded])), array)

    def weight(self, file: str, name: str, array: Any) -> dict[str, Any]:
        framework = frameworks.owner(array)
        identity = framework.identity(array) if framework else id(array)
        if identity not in self._tied:
            # A weight such as a sparse one comes in several arrays.
            while name in self._keys:
                name += "+"
            self._keys.add(name)
            # Holding the array keeps its identity from being used again.
            self._tied[identity] = (array, self._copy(file, name, array))
        return self._tied[identity][1]

    def _copy(self, file: str, key: str, array: Any) -> dict[str, Any]:
        framework, parts = frameworks.owner(array), _parts(array)
        own_file = file if manifest.FROZEN_FILE.fullmatch(file) else manifest.shard_file(self._rank)
        for number, (offset, part) in enumerate(parts or ()):
            own_key = key + f"@{number}" * bool(number)
            if own_file not in self._on_disk:
                self._put(own_file, own_key, part)
            entry = {"file": own_file, "key": own_key, "offset": [*offset], "shape": [*part.shape]}
            self.parts.append((key, entry))
        if parts is not None:
            self.sharded_sizes[key] = math.prod(array.shape)
        elif self._rank == 0 and file not in self._on_disk:
            self._put(file, key, array)
        return {
            "$": "array",
            "file": file if parts is None else None,
            "key": key,
            "kind": framework.NAME if framework else "numpy",
            "dtype": _dtype_name(array),
            "shape": list(array.shape),
        }

    def _put(self, file: str, key: str, array: Any) -> None:
        self.files[file][key] = copied(array, self._buffers.pop((file, key), None))


def copied(array: Any, reuse: NDArray[np.uint8] | None = None) -> RawArray:
    """A copy of the bytes of any framework's array, or NumPy's."""
    made_progress()
    framework = frameworks.owner(array)
    return (framework.to_raw if framework else _to_raw)(array, reuse)


def _parts(array: Any) -> list[tuple[tuple[int, ...], Any]] | None:
    framework = frameworks.owner(array)
    return framework.parts(array) if framework else None


def _dtype_name(array: Any) -> str:
    if not isinstance(array, np.ndarray):
        return str(array.dtype).rpartition(".")[2]
    dtype: np.dtype[Any] = array.dtype
    return dtype.name if dtype.kind in "biufc" else dtype.newbyteorder("=").str


def _to_raw(array: NDArray[Any], reuse: NDArray[np.uint8] | None) -> RawArray:
    fits = reuse is not None and reuse.nbytes == array.nbytes
    memory = reuse if fits and reuse is not None else np.empty(array.nbytes, np.uint8)
    dtype = _dtype_name(array)
    np.ndarray(array.shape, dtype, memory.data)[...] = array
    return RawArray(dtype, array.shape, memory)
