"""Values checked against annotations, with errors that name the dotted path.

msgspec judges each single value. Sections are walked here, since it neither names a misspelt key
of a dataclass nor knows which text had no quotes.
"""

import contextlib
import dataclasses
import enum
import inspect
import re
import sys
import types
import typing
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import PurePath
from typing import Any

import msgspec

from treadle.engine.fit_options import Cadence
from treadle.errors import UsageError, choices
from treadle.errors.redaction import redacted_setting
from treadle.tasks.yaml_file import Unquoted

_NULL = ("", "~", "null", "Null", "NULL")
_TRUTH = {"true": True, "false": False}
_ALSO_TRUTH = {"yes": True, "on": True, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,100}", re.ASCII)
_FLOAT = re.compile(r"[-+]?((\d[\d_]*(\.[\d_]*)?|\.\d+)(e[-+]?\d+)?|\.inf)", re.ASCII | re.I)
_LISTS = (list, tuple, set, frozenset, abc.Sequence, abc.Collection, abc.Iterable)
_WORDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    types.NoneType: "null",
}


class _Mismatch(UsageError):
    """The value itself is of another kind, as opposed to something inside it."""


class Rejected(UsageError):
    """A section's values are of the right types, and its own check refuses them."""


@dataclasses.dataclass(frozen=True)
class _Unreadable:
    """An annotation, such as one under `TYPE_CHECKING`. It matters only if it is given a value."""

    why: str


def checked(value: Any, kind: Any, path: str, default: Any = None) -> Any:
    """`value` as the annotation `kind` asks. A section takes what it lacks from a `default` one."""
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if isinstance(kind, _Unreadable):
        raise UsageError(f"The annotation of {path} cannot be read: {kind.why}.")
    if origin in (typing.Annotated, typing.Final) and inner:
        value = checked(value, inner[0], path, default)
        limits = [each for each in inner[1:] if isinstance(each, msgspec.Meta)]
        try:
            return msgspec.convert(value, kind) if limits else value
        except msgspec.ValidationError as error:
            raise UsageError(f"{path} is {_shown(value, path)}. {error}.") from None
    if kind in (Any, object, inspect.Parameter.empty):
        return untyped(value)
    if origin in (typing.Union, types.UnionType):
        return _one_of(value, kind, path, default)
    if is_section(origin):
        if isinstance(value, dict) or _is_null(value):
            return _section(value if isinstance(value, dict) else {}, origin, path, default)
    elif origin in (dict, abc.Mapping, abc.MutableMapping):
        if isinstance(value, dict):
            keys, items = inner or (str, Any)
            return {
                checked(key, keys, f"A key of {path}"): checked(item, items, f"{path}.{key}")
                for key, item in value.items()
            }
    elif origin in _LISTS:
        if isinstance(value, list):
            is_fixed = origin is tuple and inner and inner[-1] is not ...
            kinds = inner if is_fixed else (inner[0] if inner else Any,) * len(value)
            if len(kinds) == len(value):
                pairs = enumerate(zip(value, kinds, strict=True))
                made = origin if origin in (tuple, set, frozenset) else list
                return made(checked(item, each, f"{path}.{n}") for n, (item, each) in pairs)
    else:
        if isinstance(value, dict) and isinstance(kind, type):
            # msgspec makes a TypedDict or a Struct, and would pass over a key that it lacks.
            known = typing.get_type_hints(kind)
            for key in (each for each in value if known and each not in known):
                raise _unknown(key, f"{path}.", known)
        for reading in _readings(value, kind):
            with contextlib.suppress(msgspec.ValidationError, TypeError):
                return msgspec.convert(reading, kind, dec_hook=_as_path)
    raise _mismatch(value, kind, path)


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind)


def untyped(value: Any) -> Any:
    """With nothing to go by, only what is surely a number, a truth value or null is one."""
    if isinstance(value, dict):
        return {str(key): untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [untyped(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if _is_null(value) or value.lower() in _TRUTH:
        return _TRUTH.get(value.lower())
    number = None if re.match(r"[-+]?0\d", value) else _number(value)
    return str(value) if number is None else number


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in _NULL)


def _number(text: str) -> int | float | None:
    with contextlib.suppress(ValueError):
        if _INTEGER.fullmatch(text):
            return int(text)
        if _FLOAT.fullmatch(text):
            return float(text.lower().replace(".inf", "inf"))
    return None


def _readings(value: Any, kind: Any) -> Iterator[Any]:
    """What a value may stand for, the likeliest first."""
    yield (first := untyped(value))
    if isinstance(value, Unquoted) and first is not None:
        yield str(value)
        if value.lower() in _ALSO_TRUTH:
            yield _ALSO_TRUTH[value.lower()]
        if (first := _number(value)) is not None:
            yield first
    if isinstance(first, float) and first.is_integer():
        yield int(first)
    if isinstance(kind, enum.EnumType) and isinstance(value, str) and value in kind.__members__:
        yield kind[value].value


def _as_path(kind: type, value: Any) -> Any:
    """No other class is made from a file's value."""
    if issubclass(kind, PurePath) and isinstance(value, str):
        return kind(value)
    raise TypeError


def _one_of(value: Any, kind: Any, path: str, default: Any) -> Any:
    options = typing.get_args(kind)
    if _is_null(value) and types.NoneType in options:
        return None
    own, inside = type(untyped(value)), None
    for option in sorted(options, key=lambda each: (each is not own, each is str)):
        try:
            return checked(value, option, path, default)
        except UsageError as error:
            if not (isinstance(error, _Mismatch) and str(error).startswith(f"{path} must")):
                inside = inside or error
    raise inside or _mismatch(value, kind, path)


def _section(values: dict[str, Any], kind: Any, path: str, default: Any) -> Any:
    # A cadence's fields are alternatives: `{steps: 500}` does not also mean each epoch.
    inherits = isinstance(default, kind) and kind is not Cadence
    base = {f.name: getattr(default, f.name) for f in dataclasses.fields(kind) if inherits}
    given = arguments(values, kind, path, base)
    try:
        return kind(**given)
    except ValueError as error:
        raise Rejected(f"{path}: {error}") from None


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those of a function or a dataclass, with annotations that are no longer strings."""
    found = {}
    for name, each in inspect.signature(function).parameters.items():
        bases = getattr(function, "__mro__", ())
        owner = next((c for c in bases if name in inspect.get_annotations(c)), function)
        module = inspect.getmodule(inspect.unwrap(getattr(owner, "func", owner))) or sys
        holder = type("Holder", (), {"__annotations__": {name: each.annotation}})
        try:
            kind = typing.get_type_hints(holder, vars(module), include_extras=True)[name]
        except (NameError, AttributeError, TypeError) as error:
            kind = _Unreadable(f"{error}. Define or import it at the top of {module.__name__}")
        found[name] = each.replace(annotation=kind)
    return found


def arguments(
    values: Mapping[str, Any],
    function: Callable[..., Any],
    path: str,
    base: Mapping[str, Any] | None = None,
    others: Mapping[str, inspect.Parameter] | None = None,
) -> dict[str, Any]:
    """The keyword arguments of a function or a dataclass, with every default filled in.

    `base` has values that replace its defaults. `others` are parameters of someone else's.
    """
    prefix, every = f"{path}." if path else "", parameters(function).values()
    named = {p.name: p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    rest = next((p for p in every if p.kind is p.VAR_KEYWORD), None)
    found = {}
    for key in (str(each) for each in values if each not in named):
        if rest is None:
            known = {**named, **(others or {})}
            raise _unknown(key, prefix, {k: p.annotation for k, p in known.items()})
        found[key] = checked(values[key], rest.annotation, prefix + key)
    defaults = {name: each.default for name, each in named.items()}
    for each in dataclasses.fields(function) if dataclasses.is_dataclass(function) else ():
        if each.default_factory is not dataclasses.MISSING:
            defaults[each.name] = each.default_factory()
    defaults |= base or {}
    for name, parameter in named.items():
        kind, default = parameter.annotation, defaults[name]
        if name in values and not (default is None and _is_null(values[name])):
            found[name] = checked(values[name], kind, prefix + name, default)
        elif default is not parameter.empty:
            found[name] = default
        elif is_section(kind) or isinstance(kind, _Unreadable):
            found[name] = checked({}, kind, prefix + name)
        else:
            raise UsageError(f"The setting {prefix}{name} is missing. It is {_described(kind)}.")
    return found


def _unknown(key: str, prefix: str, known: Mapping[str, Any]) -> UsageError:
    """`known` has the annotations, since the key may belong in one of those sections."""
    advice = choices(key, known).replace("Did you mean '", f"Did you mean '{prefix}", 1)
    for name, kind in known.items():
        if any(key in parameters(k) for k in (kind, *typing.get_args(kind)) if is_section(k)):
            advice = f"Did you mean '{prefix}{name}.{key}'?"
            break
    return UsageError(f"There is no setting {prefix}{key}. {advice}")


def _mismatch(value: Any, kind: Any, path: str) -> _Mismatch:
    text = f"{path} must be {_described(kind)}, not {_shown(value, path)}."
    if isinstance(value, str) and (names := _names(kind)):
        text += "".join(f" Did you mean {each!r}?" for each in get_close_matches(value, names, 1))
    elif type(value) is str and not isinstance(untyped(Unquoted(value)), str | None):
        text += " Leave the quotes out."
    return _Mismatch(text)


def _shown(value: Any, path: str) -> str:
    if isinstance(value, dict | list):
        return "a section" if isinstance(value, dict) else f"a list of {len(value)}"
    return "null" if _is_null(value) else f"{redacted_setting(path, untyped(value))!r:.80}"


def _names(kind: Any) -> list[str]:
    """The words that a choice allows."""
    if isinstance(kind, enum.EnumType):
        return list(kind.__members__)
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return [each for each in inner if isinstance(each, str)]
    is_union = origin in (typing.Union, types.UnionType)
    return [name for each in inner if is_union for name in _names(each)]


def _described(kind: Any) -> str:
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is typing.Annotated:
        return _described(inner[0])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_described, inner)))
    if origin is typing.Literal or isinstance(kind, enum.EnumType):
        return " or ".join(map(repr, inner or _names(kind)))
    if is_section(origin):
        return f"a section with the keys {', '.join(inspect.signature(origin).parameters)}"
    if origin in _LISTS:
        is_fixed = origin is tuple and inner and inner[-1] is not ...
        return f"a list of {len(inner)}" if is_fixed else "a list"
    if isinstance(origin, type) and issubclass(origin, Mapping | PurePath):
        return "a path" if issubclass(origin, PurePath) else "a section"
    if kind in (Any, inspect.Parameter.empty):
        return "an argument of the task"
    return _WORDS.get(kind) or f"a {getattr(origin, '__name__', origin)}"
