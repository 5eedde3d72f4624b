"""The records of a manifest. A checksum shows only that it is as someone wrote it.

A record may have more fields than are listed here, and one with a default may be missing.
"""

import math
import reprlib
import sys
from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from treadle.storage.checkpoint.encoding import outline

T = TypeVar("T")

# Tied weights are stored once and loaded once per name, so a small file could ask for much.
_MOST_COPIES = 256
_FREE_ELEMENTS = 1 << 28
_DTYPE = r"\A([a-z][a-z0-9_]{1,31}|[<>|][USMm]\d{1,9}(\[\w{1,16}\])?)\Z"

# A description completes the message "... is -1, not ...".
_Count = Annotated[int, Meta(ge=0, lt=1 << 62, description="a count")]
_PositiveCount = Annotated[int, Meta(gt=0, lt=1 << 62, description="a count above 0")]
_Real = Annotated[float | bool, Meta(description="a number")]
_Axes = Annotated[list[_Count], Meta(max_length=64, description="a shape of no more than 64 axes")]
_Digests = dict[
    str, Annotated[str | tuple[_Real, _Real, _Real, _Real], Meta(description="a fingerprint")]
]
_HeldValues = dict[str, dict[Any, Any]]


class SchemaError(ValueError):
    """Says which value is wrong, and what it should be."""


class FileEntry(Struct, frozen=True):
    size: _Count
    sha256: str


class ShardEntry(Struct, frozen=True):
    """Where a box of an array is stored. `offset` is its corner in the whole."""

    file: str
    key: str
    offset: _Axes
    shape: _Axes


class ArrayEntry(Struct, frozen=True):
    """What stands for an array in the state. `file` is None if it is sharded."""

    file: str | None
    key: str
    kind: Annotated[Literal["numpy", "torch", "jax", "keras"], Meta(description="a kind of array")]
    dtype: Annotated[str, Meta(pattern=_DTYPE, description="a dtype")]
    shape: _Axes


class KeepEntry(Struct, frozen=True):
    last: _PositiveCount | None
    best: _Count
    every: _PositiveCount | None
    through: _Count | None
    shared_through: _Count | None
    best_steps: list[_Count]
    unasked_steps: list[_Count]
    needed: _Count | None = None


class Header(Struct, frozen=True):
    """The fields that storage itself reads. They hold no encoded value."""

    format: Annotated[int, Meta(gt=0, description="a version")]
    step: _Count
    epoch: _Count
    history_bytes: _Count
    history_rows: _Count | None
    not_finite: _Count | None
    keep: KeepEntry | None
    files: dict[str, FileEntry]
    shards: dict[str, list[ShardEntry]]

    def shards_of(self, array: ArrayEntry) -> list[ShardEntry]:
        """An array that is stored whole has one."""
        if array.file is None:
            return self.shards.get(array.key, [])
        return [ShardEntry(array.file, array.key, [0] * len(array.shape), array.shape)]


class _SettingsRecord(Struct):
    data: dict[str, Any]
    learner: dict[str, Any]


class _StartFromRecord(Struct):
    name: str
    place: str
    identity: str | None


class _GapRecord(Struct):
    name: str
    fit: str | None
    changed: list[str]
    values: bytes


class _LaunchRecord(Struct):
    id: str = ""
    start_from: _StartFromRecord | UnsetType = UNSET
    config: dict[str, Any] = {}
    layers: dict[str, Any] = {}
    rates: list[list[_Real]] = []
    samples: dict[str, list[_Digests]] = {}
    lengths: dict[str, _Count | None] = {}
    first_items: dict[str, list[_Digests]] = {}
    fits: list[str] = []
    gaps: list[_GapRecord] = []


class _InventoryRecord(Struct):
    held: dict[str, _HeldValues] = {}
    constants: dict[str, _Digests] = {}
    keys: dict[str, _Count] = {}
    shards: dict[str, Any] = {}
    held_each: dict[str, list[_HeldValues | None]] = field(default={}, name="held by process")
    tracked_each: dict[str, list[Any]] = field(default={}, name="tracked by process")
    devices: dict[str, list[list[str]]] = field(default={}, name="tracked devices")


class _PositionRecord(Struct):
    epoch: _Count
    offset: _Count
    micro_batches: _Count
    cursor: Any


class _ProgressRecord(Struct):
    step: _Count
    position: _PositionRecord
    epochs_begun: _Count
    restarts: _Count
    origin: tuple[_Count, _Count, _Count]
    epoch_shift: int = 0
    origin_cursor: dict[Any, Any] = {}
    cut_short: tuple[_Count, _Count] = (0, 0)


class _EventsRecord(Struct):
    counts: dict[str, _Count]
    pending: list[tuple[str, _Count, _Count, list[tuple[str, str, str]] | None]]


class _TotalsRecord(Struct):
    loss: _Real
    samples: _Real
    seconds: _Real


class _MetricsRecord(Struct):
    latest: dict[str, _Real]
    last_epoch: dict[str, _Real]
    totals: _TotalsRecord
    epoch: dict[str, Any]
    skipped_in_a_row: dict[str, _Count]


class _OpenValidationRecord(Struct):
    step: _Count
    names: list[str]
    metrics: dict[str, _Real]
    due: Any


class _ValidationRecord(Struct):
    open: _OpenValidationRecord | None


class _BestRecord(Struct):
    name: str
    sign: _Real
    step: _Count | None
    value: _Real | None
    bar: _Real | None
    waited: _Count
    runners_up: list[tuple[_Count, _Real]]


class _FitRecord(Struct):
    stopped_under: list[Any] | None
    ended: list[tuple[list[Any], str]]
    standing: _BestRecord | None
    earlier: list[tuple[_Count, _BestRecord]]
    validated: dict[str, _Count]
    peak_rate: _Real | None


class _StateRecord(Struct):
    """The run's own fields, as `outline` decodes them."""

    id: str
    settings: _SettingsRecord
    environment: dict[str, Any]
    launch: _LaunchRecord
    inventory: _InventoryRecord
    progress: _ProgressRecord
    events: _EventsRecord
    metrics: _MetricsRecord
    validation: _ValidationRecord
    fit: _FitRecord
    tracked: dict[str, Any]
    weights: dict[str, Any]
    learner: Any
    journal: str = ""


def check(fields: Mapping[str, Any]) -> Header:
    """Raise `SchemaError` unless these are a manifest's fields, whose files can hold its arrays."""
    header = convert(fields, Header, "manifest")
    references: list[dict[str, Any]] = []
    state = {}
    for name in fields.keys() - {"files", "shards"}:
        try:
            state[name] = outline(fields[name], references.append)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise SchemaError(f"manifest.{name} is wrongly encoded ({error!r})") from None
    for name, total in convert(state, _StateRecord, "manifest").metrics.epoch.items():
        if not _is_metric(total):
            raise _mismatch(f"manifest.metrics.epoch[{name!r}]", total, "a metric")
    _check_arrays([convert(each, ArrayEntry, "an array") for each in references], header)
    return header


def _is_metric(value: Any) -> bool:
    match value:
        case ["map", inner]:
            return _is_metric(inner)
        case [str(), *numbers]:
            return all(
                abs(each) <= sys.float_info.max
                if isinstance(each, int)
                else isinstance(each, float | complex | None)
                for each in numbers
            )
    return False


def _check_arrays(arrays: list[ArrayEntry], header: Header) -> None:
    """An element takes at least a byte, so the files' sizes bound the memory that is asked for."""
    for array in {(each.file, each.key, *each.shape): each for each in arrays}.values():
        _check_shards(array, header.shards_of(array), header.files)
    stored = sum(entry.size for entry in header.files.values())
    if sum(math.prod(each.shape) for each in arrays) > _MOST_COPIES * stored + _FREE_ELEMENTS:
        raise SchemaError(f"its arrays are more than {_MOST_COPIES} times as large as its files")


def _check_shards(array: ArrayEntry, shards: list[ShardEntry], files: dict[str, FileEntry]) -> None:
    for shard in shards:
        name, file, shape = f"the array {shard.key!r}", shard.file, shard.shape
        if file not in files:
            raise SchemaError(f"{name} is in {file!r}, which is not among its files")
        if math.prod(shape) > files[file].size:
            raise SchemaError(f"{name} has the shape {shape}, which is too large for {file}")
        axes = zip(shard.offset, shape, array.shape, strict=False)
        inside = all(start + size <= whole or not size for start, size, whole in axes)
        if not inside or not len(shard.offset) == len(shape) == len(array.shape):
            raise SchemaError(
                f"a part of the array {array.key!r} lies outside its shape {array.shape}"
            )
    # A shard that is listed twice would make an array larger than its files.
    distinct = len({(shard.file, shard.key) for shard in shards}) == len(shards)
    if not distinct or sum(math.prod(shard.shape) for shard in shards) != math.prod(array.shape):
        raise SchemaError(
            f"the parts of the array {array.key!r} do not make up its shape {array.shape}"
        )


def convert(value: Any, kind: type[T], where: str) -> T:
    """`value` as a `kind`. msgspec's error shows no value and no key, so ours looks for both."""
    try:
        return msgspec.convert(value, kind, builtin_types=[bytes])
    except (msgspec.ValidationError, UnicodeError):
        pass
    bare, what = _unwrapped(kind)
    for item in _items(value, bare, where):
        convert(*item)
    raise _mismatch(where, value, what)


def _mismatch(where: str, value: Any, what: str) -> SchemaError:
    return SchemaError(f"{where} is {reprlib.repr(value)}, not {what}")


def _unwrapped(kind: Any) -> tuple[Any, str]:
    """A type without its `| None` and its annotation, and the words for it."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin is Annotated:
        return arguments[0], arguments[1].description
    if origin in (Union, UnionType):
        return _unwrapped(next(each for each in arguments if each not in (NoneType, UnsetType)))
    words = {str: "a string", bytes: "bytes", int: "a whole number", list: "a list"}
    return kind, (words | {tuple: f"a list of {len(arguments)}"}).get(origin, "an object")


def _items(value: Any, kind: Any, where: str) -> Iterator[tuple[Any, Any, str]]:
    """What a container holds, each with its type and its name."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(value, list | tuple):
        kinds = arguments * len(value) if origin is list else arguments if origin is tuple else ()
        if len(kinds) == len(value):
            yield from ((item, kinds[i], f"{where}[{i}]") for i, item in enumerate(value))
    elif isinstance(value, dict) and origin is dict:
        for key, item in value.items():
            yield key, arguments[0], f"a key of {where}"
            yield item, arguments[1], f"{where}[{key!r}]"
    elif isinstance(value, dict) and origin is None and issubclass(kind, Struct):
        for each in msgspec.structs.fields(kind):
            if (name := each.encode_name) in value:
                yield value[name], each.type, f"{where}.{name}"
            elif each.required:
                raise SchemaError(f"{where} lacks {name!r}")
