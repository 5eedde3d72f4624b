"""The Python values that a compiled function has read, and whether they still hold.

Tracing keeps such a value as a constant. If a handler changed it, an unbroken run would go on with
the old one and a resumed run with the new. So the function is compiled again when one changes.
"""

import dis
import functools
import inspect
import itertools
import numbers
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np

from treadle.errors import warn
from treadle.jax import nnx

_LIBRARIES = {"treadle", "jax", "jaxlib", "optax", "flax", "keras", "numpy"}
_MOST_OBJECTS = 2000
_MOST_ITEMS = 64
_MOST_NUMBERS = 1024
_MANY_CHANGES = 10
_GONE = object()


class _Slot(NamedTuple):
    """A variable, attribute or item, and the value that it had."""

    name: str
    read: Callable[[], Any]
    value: Any

    def holds(self) -> bool:
        now = _read(self.read)
        return now is self.value or _equal(now, self.value)


_open_slots: ContextVar[list[_Slot] | None] = ContextVar("slots", default=None)


def depend_on(name: str, read: Callable[[], Any]) -> None:
    """If a function is being traced, it holds only while `read` gives what it gives now."""
    if (slots := _open_slots.get()) is not None:
        slots.append(_Slot(name, read, read()))


class Watched:
    """`fn`, with the values that it, or the `others` that are compiled with it, can read."""

    def __init__(self, fn: Any, *others: Any) -> None:
        self.fn, self._others = fn, others
        self._slots: list[_Slot] = []
        self._calls = self._changes = 0
        self._traced = False
        self.traces = 0
        """How often it was traced with the values that it has now."""
        found = Walk(fn, *others).found.values()
        self._generators = [(each, _rewinder(each)) for _, each in found if _is_generator(each)]

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around calls of the compiled function."""
        self._calls += 1
        if changed := next((slot for slot in self._slots if not slot.holds()), None):
            self._forget(changed.name)
        try:
            yield
        finally:
            if self._traced:
                # What the function itself changes, or its callbacks do, is none of its inputs.
                with suppress(jax.errors.JaxRuntimeError):  # Reading the results raises it.
                    jax.effects_barrier()
                self._slots, self._traced = [s for s in self._slots if s.holds()], False

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Around a trace. Each draws the same numbers, wherever a launch happens to make it."""
        self._slots = self._slots or Walk(self.fn, *self._others).slots
        self._traced = True
        with ExitStack() as stack:
            stack.callback(_open_slots.reset, _open_slots.set(self._slots))
            for generator, to_start in self._generators:
                stack.callback(_rewinder(generator))
                to_start()
            yield

    def _forget(self, name: str) -> None:
        # A new jit would not do: a scan or a jit inside the function keeps its own trace.
        jax.clear_caches()
        self._slots, self._changes, self.traces = [], self._changes + 1, 0
        if self._changes == _MANY_CHANGES and self._calls < _MANY_CHANGES**2:
            warn(
                "recompiling",
                f"A compiled function reads {name}, which keeps changing, so it is compiled again "
                "each time. Compute the value from a counter in state=, or for the optimizer in a "
                "schedule.",
            )


class Walk:
    """What the script's own code can reach from these roots, by the names that occur in it.

    `found` has each object with its path. `names` are those of the attributes and globals that the
    code reads.
    """

    def __init__(self, *roots: Any) -> None:
        self.found: dict[int, tuple[str, Any]] = {}
        self.slots: list[_Slot] = []
        self.names = {"__call__", "__wrapped__", "setup"}
        self._texts: set[str] = set()
        self._nodes: dict[int, Any] = {}
        self._home = _package(getattr(getattr(roots[0], "func", roots[0]), "__module__", None))
        self._queue = deque(("", root, True) for root in roots)
        # Members that no code has named so far, and dicts, which are read when most code has been.
        self._unnamed: list[tuple[str, str, Any]] = []
        self._dicts: deque[tuple[str, Any, bool]] = deque()
        while (self._queue or self._dicts) and len(self.found) < _MOST_OBJECTS:
            if not self._queue:
                self._dict(*self._dicts.popleft())
                continue
            path, value, own = self._queue.popleft()
            if id(value) not in self.found and not _is_plain(value):
                self.found[id(value)] = path, value
                self._visit(path, value, own)

    def _add(self, path: str, read: Callable[[], Any], own: bool = True) -> None:
        value = _read(read)
        if own:
            self.slots.append(_Slot(path, read, value))
        self._queue.append((path, value, own))

    def _visit(self, path: str, value: Any, own: bool) -> None:
        """`own` is False inside a library's closure, which is searched only for functions."""
        if isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._queue += [("self", value.__self__, True), (path, value.__func__, own)]
        elif isinstance(value, functools.partial):
            given = [(path, value.func), *((path, each) for each in value.args)]
            self._queue += [(*each, own) for each in (*given, *value.keywords.items())]
        elif isinstance(value, property | staticmethod | classmethod):
            self._queue.append((path, getattr(value, "fget", None) or value.__func__, own))  # type: ignore[union-attr]
        elif isinstance(value, np.ndarray):
            if own and value.size <= _MOST_NUMBERS:
                self._add(path, value.tobytes)
        elif isinstance(value, dict):
            self._dicts.append((path, value, own))
        elif isinstance(value, list | tuple):
            if mutable := own and isinstance(value, list):
                self._add(path, value.__len__)
            for place, item in enumerate(value[:_MOST_ITEMS]):
                if mutable:
                    self._add(f"{path}[{place}]", functools.partial(operator.getitem, value, place))
                else:
                    self._queue.append((f"{path}[{place}]", item, own))
        else:
            if nnx.is_node(value) and id(value) not in self._nodes:
                self._graph(path, value)
            self._members(path, value)

    def _graph(self, path: str, root: Any) -> None:
        """Flax reads an NNX object's variables and flags, so the script's code names none."""
        for inner, node in nnx.nodes(root):
            self._nodes[id(node)], name = node, f"{path}.{inner}".rstrip(".")
            reads: dict[str, Callable[[], Any]] = {}
            if nnx.is_a(node, "Variable"):
                reads[name] = functools.partial(nnx.raw_value, node)
            elif not nnx.is_a(node, "State"):
                for key, item in nnx.members(node).items():
                    if _is_plain(item) or nnx.is_node(item):
                        reads[f"{name}.{key}"] = functools.partial(getattr, node, key)
            self.slots += [_Slot(label, read, read()) for label, read in reads.items()]

    def _function(self, fn: types.FunctionType) -> None:
        own = not self._is_library(fn.__globals__.get("__name__"))
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            self._add(name, functools.partial(getattr, cell, "cell_contents"), own)
        if not own:
            return
        defaults = (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values())
        self._queue += [(f"a default of {fn.__name__}", value, True) for value in defaults]
        named, attributes, texts = _read_by(fn.__code__)
        for name in sorted(named & fn.__globals__.keys()):
            self._add(name, functools.partial(fn.__globals__.get, name))
        self.names |= named | attributes
        self._texts |= texts
        waiting, self._unnamed = self._unnamed, []
        for each in waiting:
            self._member(*each)

    def _dict(self, path: str, value: dict[Any, Any], own: bool) -> None:
        keys = list(itertools.islice(value, _MOST_ITEMS))
        for key in [key for key in keys if key in self._texts or key in self.names] or keys:
            self._add(f"{path}[{key!r}]", functools.partial(value.get, key), own)

    def _members(self, path: str, value: Any) -> None:
        kind = value if isinstance(value, type) else type(value)
        if isinstance(value, types.ModuleType | type):
            if self._is_library(value.__module__ if value is kind else value.__name__):
                return
        elif _package(kind.__module__) == "treadle":
            return
        spaces = [vars(each) for each in kind.__mro__ if not self._is_library(each.__module__)]
        spaces.append(_read(lambda: object.__getattribute__(value, "__dict__")))
        for name in {name: 0 for each in spaces if isinstance(each, Mapping) for name in each}:
            self._member(path, name, value)

    def _member(self, path: str, name: str, owner: Any) -> None:
        if name not in self.names:
            self._unnamed.append((path, name, owner))
        else:
            self._add(f"{path}.{name}", _reader(owner, name))

    def _is_library(self, module: Any) -> bool:
        top = _package(module)
        if top in _LIBRARIES or top in sys.stdlib_module_names:
            return True
        spec = getattr(sys.modules.get(top), "__spec__", None)
        return top != self._home and "-packages" in (getattr(spec, "origin", None) or "")


def _reader(owner: Any, name: str) -> Callable[[], Any]:
    """Reads an attribute without running the script's code, such as a property."""
    member = inspect.getattr_static(owner, name, None)
    if isinstance(member, types.MemberDescriptorType) or not hasattr(type(member), "__get__"):
        return functools.partial(getattr, owner, name)
    return lambda: member


@functools.lru_cache(maxsize=1024)
def _read_by(code: types.CodeType) -> tuple[set[str], set[str], set[str]]:
    """The globals, the attributes and the strings in this code, and in what it defines."""
    steps = list(dis.get_instructions(code))
    named = {each.argval for each in steps if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    attributes = {each.argval for each in steps if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    texts = {each for each in code.co_consts if isinstance(each, str)}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for whole, part in zip((named, attributes, texts), _read_by(inner), strict=True):
                whole |= part
    return named, attributes, texts


def _read(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (AttributeError, LookupError, TypeError, ValueError):
        return _GONE


def _package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _is_generator(value: Any) -> bool:
    return type(value) in (np.random.Generator, np.random.RandomState, random.Random)


def _rewinder(generator: Any) -> Callable[[], None]:
    """A function that gives the generator its present state again."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state(legacy=False))


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, numbers.Number | str | bytes | jax.Array)


def _equal(new: Any, old: Any) -> bool:
    if type(new) is not type(old):
        return False
    if isinstance(old, jax.Array) and old.is_deleted():
        return False  # A jitted update was given its memory.
    if isinstance(new, jax.Array | np.ndarray):
        small = new.size <= _MOST_NUMBERS and new.dtype == old.dtype
        return small and new.shape == old.shape and bool((new == old).all())
    if isinstance(new, tuple):
        return len(new) == len(old) and all(map(_equal, new, old))
    return new is old or (_is_plain(new) and bool(new == old))
