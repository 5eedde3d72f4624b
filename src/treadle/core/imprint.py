"""Telling cheaply whether anything that some objects hold has changed."""

import argparse
import contextlib
import enum
import inspect
import itertools
import math
import types
from collections.abc import Container, Hashable, Mapping
from typing import Any

import numpy as np

from treadle.core import frameworks
from treadle.core.fingerprints import fingerprint
from treadle.core.generators import as_generator
from treadle.core.walk import MOST_ITEMS, SCALARS, held_by, is_users, walk

_MOST_OBJECTS = 1000
_MOST_ELEMENTS = 1 << 19
"""Of all arrays together."""
_OPEN = (types.SimpleNamespace, argparse.Namespace, types.MethodType)


class Imprint:
    """A bounded record of all that `roots` lead to, but for the states of generators.

    Of a large array or container only a part is recorded. Those, and libraries' objects, are
    `hidden`: they may change and leave the same imprint.
    """

    def __init__(self, roots: Mapping[str, Any], skip: Container[int] = ()) -> None:
        self.values: dict[int, Any] = {}
        """By id. They are held, so that no id is used again."""
        self.hidden: dict[int, Any] = {}
        self._marks: dict[int, Hashable] = {}
        self._elements_left = _MOST_ELEMENTS
        self._named: set[int] = set()
        self._take(roots, skip)
        if any(each not in self.values and each not in skip for each in self._named):
            self.hidden |= {k: v for k, v in self.values.items() if not _is_fixed(v)}

    def _take(self, roots: Mapping[str, Any], skip: Container[int]) -> None:
        for found in walk(roots, skip, streams=True, most=_MOST_OBJECTS):
            value = found.value
            if isinstance(value, SCALARS) or id(value) in self.values:
                continue
            self.values[id(value)] = value
            if frameworks.is_array(value):
                self._marks[id(value)] = self._of_array(value)
            elif as_generator(value) is None:
                self._marks[id(value)] = self._of_object(value)

    def _of_object(self, value: Any) -> Hashable:
        held = [(name, self._name(item)) for name, item in held_by(value)]
        if isinstance(value, dict | list | set) or type(value).__name__ == "deque":
            if len(value) > MOST_ITEMS or len(held) < len(value):
                self.hidden[id(value)] = value
            return len(value), *held
        if not (_is_fixed(value) or is_users(type(value)) or isinstance(value, _OPEN)):
            self.hidden[id(value)] = value
        cached = value.cache_info() if type(value).__name__ == "_lru_cache_wrapper" else None
        return cached, *held

    def _name(self, item: Any) -> Hashable:
        if issubclass(type(item), SCALARS):
            return hash(item) if type(item) in (str, bytes) else fingerprint(item)
        self._named.add(id(item))
        return id(item)

    def _of_array(self, array: Any) -> Hashable:
        # A mapped file is shared and may be slow to read, and a fork cannot reach a device.
        at_hand = type(array) is np.ndarray or getattr(array, "is_cpu", False)
        with contextlib.suppress(RuntimeError, NotImplementedError):  # It is sparse or ragged.
            if at_hand and (size := math.prod(array.shape)) <= self._elements_left:
                self._elements_left -= size
                if array.dtype == object:
                    self.hidden[id(array)] = array
                return fingerprint(array)
            self.hidden[id(array)] = array
            if at_hand and array.ndim:
                counts = itertools.chain([64], itertools.repeat(2))
                steps = zip(array.shape, counts, strict=False)
                part = array[tuple(slice(None, None, n // most + 1) for n, most in steps)]
                return None if part.dtype == object else fingerprint(part)
        self.hidden[id(array)] = array
        return None

    def changed(self, later: "Imprint") -> list[Any]:
        """The objects that both have, and that hold something else now."""
        both = self._marks.keys() & later._marks.keys()
        return [self.values[each] for each in both if self._marks[each] != later._marks[each]]

    def can_be_changed_by(self, roots: Mapping[str, Any]) -> bool:
        """Whether `roots` lead to something hidden, or to memory that it shares."""
        if not self.hidden:
            return False
        spans = [*filter(None, map(_span, self.hidden.values()))]
        for found in walk(roots, streams=True):
            if id(found.value) in self.hidden:
                return True
            own = _span(found.value) if spans else None
            if own and any(own[0] < stop and start < own[1] for start, stop in spans):
                return True
        return False


def _is_fixed(value: Any) -> bool:
    code = inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type)
    constant = isinstance(value, tuple | frozenset | range | enum.Enum | np.dtype)
    return code or constant or type(value).__name__ in ("partial", "device", "dtype", "Logger")


def _span(value: Any) -> tuple[int, int] | None:
    if isinstance(value, np.ndarray):
        return np.lib.array_utils.byte_bounds(value)
    if frameworks.owner(value) is not None:
        with contextlib.suppress(AttributeError, RuntimeError, NotImplementedError):
            storage = value.untyped_storage()
            return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return None
