"""The code, numbers and strings that a function uses, and how they differ between launches."""

import argparse
import dataclasses
import enum
import functools
import hashlib
import inspect
import math
import os
import re
import time
from collections import deque
from collections.abc import Hashable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from treadle.core import bytecode
from treadle.core.settings import is_path, same
from treadle.core.walk import attributes
from treadle.crossval import functions
from treadle.crossval.functions import UserCode
from treadle.errors.redaction import is_secret, redacted_setting

FunctionDescription = dict[str, dict[str, Any]]
"""By name, such as `train_fold.lr`: a `value`, the name of a `library`'s object, or code."""

_LONGEST = 1000
_CLOCKS = [(clock, clock()) for clock in (time.time, time.monotonic, time.perf_counter)]
_SECONDS_OF_IMPORTS = 600

# These belong to the machine or the launch. A secret must not be stored either.
_NO_SETTING = re.compile(
    r"(^|_)(workers|jobs|threads|world_size|verbose|token|api_key|access_key|secret|password)$",
    re.IGNORECASE,
)
_DEVICE = re.compile(r"(cpu|gpu|cuda|mps|xpu|tpu)(:\d+)?")


def describe_function(function: Any, name: str = "train_fold") -> FunctionDescription:
    return _Describer(function, name).description()


@dataclasses.dataclass(frozen=True)
class _Use:
    """A value and how it was reached. It counts unless some code rebinds one of its `places`."""

    label: str
    value: Any
    places: tuple[Hashable, ...] = ()

    def part(self, name: object, value: Any, *places: Hashable) -> "_Use":
        return _Use(f"{self.label}.{name}", value, (*self.places, *places))


class _Describer:
    """Breadth first, so that each thing gets its shortest name."""

    def __init__(self, function: Any, name: str) -> None:
        self._user_code = UserCode(function)
        self._waiting = deque([_Use(name, function)])
        self._found: list[tuple[_Use, dict[str, Any]]] = []
        self._seen: dict[Hashable, Any] = {}
        self._rebound: set[Hashable] = set()
        self._read: set[str] = set()
        self._unread: list[tuple[str, _Use]] = []
        """Attributes, which count once some code is found to read one of that name."""

    def description(self) -> FunctionDescription:
        while self._waiting:
            while self._waiting:
                self._visit(self._waiting.popleft())
            self._waiting += [use for name, use in self._unread if name in self._read]
            self._unread = [pair for pair in self._unread if pair[0] not in self._read]
        kept = [pair for pair in self._found if self._rebound.isdisjoint(pair[0].places)]
        return {use.label: entry for use, entry in reversed(kept)}

    def _visit(self, use: _Use) -> None:
        value, kind = use.value, type(use.value)
        if _is_plain(value):
            name = use.label.rpartition(".")[2]
            if not (
                _NO_SETTING.search(name) or is_secret(name, value) or _is_of_this_launch(value)
            ):
                self._found.append((use, {"value": _stored(value)}))
        elif kind is FunctionType and self._user_code.owns(value):
            self._found.append((use, functions.describe_code(value)))
            self._waiting += self._used_by(use) if self._is_new(value) else ()
        elif issubclass(kind, tuple):
            self._waiting += map(use.part, range(_LONGEST), value)
        elif issubclass(kind, functools.partial):
            self._waiting += [*_arguments(use), dataclasses.replace(use, value=value.func)]
        elif kind in (MethodType, staticmethod, classmethod, property):
            function = value.fget if kind is property else value.__func__
            self._waiting.append(dataclasses.replace(use, value=function))
            if kind is MethodType and self._user_code.owns(type(value.__self__)):
                self._visit_object(use.part("self", value.__self__), settings=True)
        elif (inner := attributes(value).get("__wrapped__")) is not None:
            self._waiting.append(dataclasses.replace(use, value=inner))
        elif issubclass(kind, type | ModuleType) and self._user_code.owns(value):
            self._visit_namespace(use)
        elif issubclass(kind, type) or inspect.isroutine(value):
            self._found.append((use, {"library": getattr(value, "__name__", kind.__name__)}))
        else:
            settings = dataclasses.is_dataclass(kind) or issubclass(kind, argparse.Namespace)
            self._visit_object(use, settings=settings or "." not in use.label)

    def _is_new(self, value: Any, role: str = "") -> bool:
        new = (id(value), role) not in self._seen
        self._seen[id(value), role] = value
        return new

    def _used_by(self, use: _Use) -> Iterator[_Use]:
        function: FunctionType = use.value
        code = function.__code__
        self._read |= bytecode.attributes_read(code)
        if code.co_name not in ("__init__", "__post_init__"):
            self._rebound |= bytecode.names(code, "STORE_ATTR")
        for variable in functions.variables(function):
            self._rebound |= {variable.place} if variable.rebound else set()
            yield use.part(variable.name, variable.value, variable.place)
        yield from (use.part(*pair) for pair in bytecode.defaults(function))

    def _visit_namespace(self, use: _Use) -> None:
        """Of a module, what some code reads. Of a class, its methods too: libraries call them."""
        if not self._is_new(use.value):
            return
        is_class = isinstance(use.value, type)
        for owner in filter(self._user_code.owns, use.value.__mro__ if is_class else [use.value]):
            for name, value in vars(owner).items():
                part = use.part(name, value, name, (id(vars(owner)), name))
                if is_class and type(value) is FunctionType:
                    # What `dataclasses` writes for a class is not the script's.
                    code = getattr(inspect.unwrap(value), "__code__", value.__code__)
                    if not code.co_qualname.startswith("__create_fn__"):
                        self._waiting.append(use.part(name, value))
                elif not name.startswith("__"):
                    self._unread.append((name, part))

    def _visit_object(self, use: _Use, *, settings: bool) -> None:
        """Its class's code and, if it holds `settings` and not state, its attributes."""
        value, kind = use.value, type(use.value)
        if settings and self._is_new(value, "settings"):
            held = attributes(value)
            if dataclasses.is_dataclass(kind):
                held |= {f.name: getattr(value, f.name, None) for f in dataclasses.fields(kind)}
            self._unread += [(name, use.part(name, each, name)) for name, each in held.items()]
        if self._user_code.owns(kind):
            self._visit_namespace(use.part(kind.__name__, kind))


def _arguments(use: _Use) -> Iterator[_Use]:
    """A partial's arguments, under the names of the parameters that they fill."""
    partial = use.value
    try:
        given = inspect.signature(partial.func).bind_partial(*partial.args).arguments
    except (TypeError, ValueError):
        given = {"args": partial.args}
    return (use.part(*pair) for pair in {**given, **partial.keywords}.items())


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return all(map(_is_plain, value))
    kinds = (int, float, complex, str, bytes, np.number, np.bool_, enum.Enum, range)
    return value is None or issubclass(kind, kinds)


def _is_of_this_launch(value: Any) -> bool:
    """Whether it is a reading of a clock, or has today's date in it."""
    if isinstance(value, str):
        return re.search(time.strftime(r"%Y\D?%m\D?%d"), value) is not None
    if not isinstance(value, int | float) or value < 1 or value == round(value, 3) < 1e9:
        return False
    return any(start - _SECONDS_OF_IMPORTS <= value <= clock() for clock, start in _CLOCKS)


def _stored(value: Any) -> Any:
    """A plain value as JSON holds it."""
    if isinstance(value, enum.Enum):
        value = f"{type(value).__name__}.{value.name}"
    elif isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, tuple | frozenset):
        items = [_stored(item) for item in value]
        value = items if isinstance(value, tuple) else sorted(items, key=repr)
    value = redacted_setting("", value)
    if len(text := ascii(value)) > _LONGEST:
        return f"{text[:40]}... (SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:16]})"
    native = value is None or isinstance(value, int | str | list)
    return value if native or (isinstance(value, float) and math.isfinite(value)) else text


def differences(old: FunctionDescription, new: FunctionDescription) -> dict[str, tuple[str, str]]:
    """By name, what it was and what it is. What only one side has is not compared."""
    found = {name: _difference(old[name], new[name]) for name in sorted(old.keys() & new.keys())}
    return {name: pair for name, pair in found.items() if pair is not None}


def _difference(old: dict[str, Any], new: dict[str, Any]) -> tuple[str, str] | None:
    if "bytecode" in old and "bytecode" in new:
        return functions.code_difference(old, new, _alike)
    if "value" in old and "value" in new:
        alike = _alike(old["value"], new["value"])
    elif "value" in old or "value" in new:
        alike = False
    else:
        # A package may be installed on one machine, and be a folder of the user's on the next.
        alike = old == new or old.keys() != new.keys()
    return None if alike else (_shown(old), _shown(new))


def _shown(entry: dict[str, Any]) -> str:
    return repr(entry["value"]) if "value" in entry else entry.get("library", "a function")


def _alike(old: Any, new: Any) -> bool:
    """Rounding, another device and a moved path are no differences."""
    if same(old, new):
        return True
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_alike, old, new))
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    if _DEVICE.fullmatch(old) and _DEVICE.fullmatch(new):
        return True
    if all(is_path(each) or (os.sep in each and os.path.exists(each)) for each in (old, new)):
        return True
    # A bare name may be a setting that a folder is called after.
    return os.path.exists(new) and not os.path.exists(old)
