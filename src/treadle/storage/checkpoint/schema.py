"""The form that a manifest must have. A checksum shows only that it is as someone wrote it."""

import math
import re
import reprlib
import sys
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

from treadle.storage.checkpoint.encoding import outline

MOST_COPIES = 256
"""Tied weights are stored once and loaded once per name, so a small file could ask for much."""

_FREE_ELEMENTS = 1 << 28
_MOST_AXES = 64
_DTYPE = re.compile(r"[a-z][a-z0-9_]{1,31}|[<>|][USMm]\d{1,9}(\[\w{1,16}\])?")

Form = Callable[[Any, str], None]
"""Takes a value and its name, and raises `SchemaError` unless the value has the form."""


class SchemaError(ValueError):
    """Says which value is wrong, and what it should be."""


def _kind(what: str, fits: Callable[[Any], object]) -> Form:
    def check(value: Any, where: str) -> None:
        if not fits(value):
            raise SchemaError(f"{where} is {reprlib.repr(value)}, not {what}")

    return check


def _is_number(value: Any) -> bool:
    return abs(value) <= sys.float_info.max if type(value) is int else isinstance(value, Number)


def _is_tally(value: Any) -> bool:
    match value:
        case ["map", inner]:
            return _is_tally(inner)
        case [str(), *numbers]:
            return all(each is None or _is_number(each) for each in numbers)
    return False


COUNT = _kind("a count", lambda value: type(value) is int and 0 <= value < 1 << 62)
_POSITIVE = _kind("a count above 0", lambda value: type(value) is int and 0 < value < 1 << 62)
TEXT = _kind("a string", lambda value: isinstance(value, str))
_NUMBER = _kind("a number", lambda value: _is_number(value) and not isinstance(value, complex))
_ANY = _kind("anything", lambda value: True)
_LIST = _kind("a list", lambda value: isinstance(value, list | tuple))
_OBJECT = _kind("an object", lambda value: isinstance(value, dict))


def _optional(form: Form) -> Form:
    return lambda value, where: None if value is None else form(value, where)


def _list_of(form: Form) -> Form:
    def check(value: Any, where: str) -> None:
        _LIST(value, where)
        for place, item in enumerate(value):
            form(item, f"{where}[{place}]")

    return check


def _row(*forms: Form) -> Form:
    def check(value: Any, where: str) -> None:
        _LIST(value, where)
        if len(value) != len(forms):
            raise SchemaError(f"{where} has {len(value)} items, not {len(forms)}")
        for place, (form, item) in enumerate(zip(forms, value, strict=True)):
            form(item, f"{where}[{place}]")

    return check


def by_name(form: Form) -> Form:
    def check(value: Any, where: str) -> None:
        _OBJECT(value, where)
        for name, item in value.items():
            TEXT(name, f"a key of {where}")
            form(item, f"{where}[{name!r}]")

    return check


def _record(optional: Form = _ANY, /, **forms: Form) -> Form:
    """An object with at least these fields, and perhaps those of `optional`."""

    def check(value: Any, where: str) -> None:
        _OBJECT(value, where)
        optional(value, where)
        for name, form in forms.items():
            if name not in value:
                raise SchemaError(f"{where} lacks {name!r}")
            form(value[name], f"{where}.{name}")

    return check


def _some_of(forms: Mapping[str, Form]) -> Form:
    """An object in which each of these fields may be missing."""

    def check(value: Any, where: str) -> None:
        _OBJECT(value, where)
        _record(**{name: form for name, form in forms.items() if name in value})(value, where)

    return check


def _shape(value: Any, where: str) -> None:
    _list_of(COUNT)(value, where)
    if len(value) > _MOST_AXES:
        raise SchemaError(f"{where} has more than {_MOST_AXES} axes")


_NUMBERS = by_name(_NUMBER)
_REFERENCE = _record(
    file=_optional(TEXT),
    key=TEXT,
    kind=_kind("a kind of array", lambda value: value in ("numpy", "torch", "jax", "keras")),
    dtype=_kind("a dtype", lambda value: isinstance(value, str) and _DTYPE.fullmatch(value)),
    shape=_shape,
)
# These are read as they stand, and so may hold no encoded value.
_CONTENTS = _record(
    format=_kind("a version", lambda value: type(value) is int and value > 0),
    step=COUNT,
    epoch=COUNT,
    history_bytes=COUNT,
    history_rows=_optional(COUNT),
    not_finite=_optional(COUNT),
    keep=_optional(
        _record(
            last=_optional(_POSITIVE),
            best=COUNT,
            every=_optional(_POSITIVE),
            through=_optional(COUNT),
            shared_through=_optional(COUNT),
            best_steps=_list_of(COUNT),
            unasked_steps=_list_of(COUNT),
        )
    ),
    files=by_name(_record(size=COUNT, sha256=TEXT)),
    shards=by_name(_list_of(_record(file=TEXT, key=TEXT, offset=_shape, shape=_shape))),
)
_STANDING = _record(
    name=TEXT,
    sign=_NUMBER,
    step=_optional(COUNT),
    value=_optional(_NUMBER),
    bar=_optional(_NUMBER),
    waited=COUNT,
    runners_up=_list_of(_row(COUNT, _NUMBER)),
)
_PENDING = _row(TEXT, COUNT, COUNT, _optional(_list_of(_row(TEXT, TEXT, TEXT))))
_SKETCH = by_name(
    lambda leaf, where: None if isinstance(leaf, str) else _row(*[_NUMBER] * 4)(leaf, where)
)
_GAP = _record(
    name=TEXT,
    fit=_optional(TEXT),
    changed=_list_of(TEXT),
    values=_kind("bytes", lambda value: isinstance(value, bytes)),
)
_LAUNCH = _some_of(
    {
        "id": TEXT,
        "start_from": _record(name=TEXT, place=TEXT, identity=_optional(TEXT)),
        "config": by_name(_ANY),
        "layers": by_name(_ANY),
        "rates": _list_of(_list_of(_NUMBER)),
        "samples": by_name(_list_of(_SKETCH)),
        "lengths": by_name(_optional(COUNT)),
        "first_items": by_name(_list_of(_SKETCH)),
        "changes": _LIST,
        "fits": _list_of(TEXT),
        "gaps": _list_of(_GAP),
    }
)
_SLOTS = by_name(_OBJECT)
_INVENTORY = _some_of(
    {
        "held": by_name(_SLOTS),
        "constants": by_name(_SKETCH),
        "keys": by_name(COUNT),
        "shards": by_name(_ANY),
        "held by process": by_name(_list_of(_optional(_SLOTS))),
        "tracked by process": by_name(_LIST),
    }
)
_STATE = _record(
    id=TEXT,
    settings=_record(data=by_name(_ANY), learner=by_name(_ANY)),
    environment=by_name(_ANY),
    launch=_LAUNCH,
    inventory=_INVENTORY,
    progress=_record(
        _some_of(
            {
                "epoch_shift": _kind("a whole number", lambda value: type(value) is int),
                "origin_cursor": _OBJECT,
                "cut_short": _row(COUNT, COUNT),
            }
        ),
        step=COUNT,
        position=_record(epoch=COUNT, offset=COUNT, micro_batches=COUNT, cursor=_ANY),
        epochs_begun=COUNT,
        restarts=COUNT,
        origin=_row(COUNT, COUNT, COUNT),
    ),
    events=_record(counts=by_name(COUNT), pending=_list_of(_PENDING)),
    metrics=_record(
        latest=_NUMBERS,
        last_epoch=_NUMBERS,
        totals=_record(loss=_NUMBER, samples=_NUMBER, seconds=_NUMBER),
        epoch=by_name(_kind("a metric", _is_tally)),
        skipped_in_a_row=by_name(COUNT),
    ),
    validation=_record(
        open=_optional(_record(step=COUNT, names=_list_of(TEXT), metrics=_NUMBERS, due=_ANY))
    ),
    fit=_record(
        stopped_under=_optional(_LIST),
        ended=_list_of(_row(_LIST, TEXT)),
        standing=_optional(_STANDING),
        earlier=_list_of(_row(COUNT, _STANDING)),
        validated=by_name(COUNT),
        peak_rate=_optional(_NUMBER),
    ),
    tracked=by_name(_ANY),
    weights=by_name(_ANY),
    learner=_ANY,
)


def fits(form: Form, value: Any) -> bool:
    try:
        form(value, "")
    except SchemaError:
        return False
    return True


def check(fields: Mapping[str, Any]) -> None:
    """Raise `SchemaError` unless these are a manifest's fields, whose files can hold its arrays."""
    _CONTENTS(fields, "manifest")
    references: list[dict[str, Any]] = []
    state = {}
    for name in fields.keys() - {"files", "shards"}:
        try:
            state[name] = outline(fields[name], references.append)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise SchemaError(f"manifest.{name} is wrongly encoded ({error!r})") from None
    _STATE(state, "manifest")
    _check_arrays(references, fields["files"], fields["shards"])


def _check_arrays(
    references: list[dict[str, Any]], files: Mapping[str, Any], shards: Mapping[str, Any]
) -> None:
    """An element takes at least a byte, so the files' sizes bound the memory that is asked for."""
    stored = sum(entry["size"] for entry in files.values())
    left, checked = MOST_COPIES * stored + _FREE_ELEMENTS, set()
    for reference in references:
        _REFERENCE(reference, "an array")
        key, shape = reference["key"], reference["shape"]
        if reference["file"] is not None:
            _check_place(reference, files)
        elif (key, *shape) not in checked:
            checked.add((key, *shape))
            _check_parts(key, shape, shards.get(key, []), files)
        left -= math.prod(shape)
        if left < 0:
            raise SchemaError(f"its arrays are more than {MOST_COPIES} times as large as its files")


def _check_place(place: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    key, file, shape = place["key"], place["file"], place["shape"]
    if file not in files:
        raise SchemaError(f"the array {key!r} is in {file!r}, which is not among its files")
    if math.prod(shape) > files[file]["size"]:
        raise SchemaError(f"the array {key!r} has the shape {shape}, which is too large for {file}")


def _check_parts(key: str, shape: list[int], parts: list[Any], files: Mapping[str, Any]) -> None:
    for part in parts:
        _check_place(part, files)
        axes = zip(part["offset"], part["shape"], shape, strict=False)
        inside = all(start + size <= whole or not size for start, size, whole in axes)
        if not inside or not len(part["offset"]) == len(part["shape"]) == len(shape):
            raise SchemaError(f"a part of the array {key!r} lies outside its shape {shape}")
    # A part that is listed twice would make an array larger than its files.
    distinct = len({(part["file"], part["key"]) for part in parts}) == len(parts)
    if not distinct or sum(math.prod(part["shape"]) for part in parts) != math.prod(shape):
        raise SchemaError(f"the parts of the array {key!r} do not make up its shape {shape}")
