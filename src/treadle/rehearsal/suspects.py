"""Finding the generators, counters and small arrays that a script holds.

One whose value at a step differs between two launches is a likely cause of their parting.
"""

import functools
import hashlib
import inspect
import itertools
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from treadle import frameworks

_MOST_OBJECTS = 50_000
_MOST_ITEMS = 64
_MOST_ELEMENTS = 4096
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
    "<",
)

# An object's name, the object, and whether the script's own code holds it.
_Found = tuple[str, Any, bool]


def fingerprints(run: Any) -> dict[str, str]:
    """A text for each, under a description such as `the generator rng`."""
    waiting: deque[_Found] = deque(_roots())
    waiting.append(("run", run, False))
    found: dict[str, str] = {}
    visited: dict[int, Any] = {}
    while waiting and len(visited) < _MOST_OBJECTS:
        name, value, users = waiting.popleft()
        if users and (described := _describe(value)) is not None:
            found.setdefault(f"the {described[0]} {name}", _short(described[1]))
        if id(value) not in visited:
            visited[id(value)] = value
            waiting.extend(_inside(name, value, users))
    return found


def _roots() -> Iterator[_Found]:
    frame = inspect.currentframe()
    while frame is not None:
        if _is_users(frame.f_code.co_filename):
            names = {**frame.f_globals, **frame.f_locals}
            yield from ((name, value, True) for name, value in names.items() if name[:2] != "__")
        frame = frame.f_back


def _inside(name: str, value: Any, users: bool) -> Iterator[_Found]:
    if isinstance(value, dict):
        items = itertools.islice(value.items(), _MOST_ITEMS)
        yield from ((f"{name}[{key!r}]", item, users) for key, item in items if type(key) is str)
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{i}]", item, users) for i, item in enumerate(value[:_MOST_ITEMS]))
    elif isinstance(value, types.FunctionType) and _is_users(value.__code__.co_filename):
        yield from _named_by(value)
    elif isinstance(value, types.MethodType):
        yield from ((name, value.__self__, False), (name, value.__func__, False))
    elif isinstance(value, functools.partial):
        yield from ((name, part, users) for part in (value.func, value.args, value.keywords))
    elif not isinstance(value, type | types.ModuleType | types.FunctionType):
        own = _is_users_module(type(value).__module__)
        for key, item in getattr(value, "__dict__", {}).items():
            # These belong to a PyTorch module, and are saved.
            saved = key in ("_parameters", "_buffers", "_modules")
            yield f"{type(value).__name__}.{key}", item, own and not saved


def _named_by(fn: types.FunctionType) -> Iterator[_Found]:
    code = fn.__code__
    yield from ((n, fn.__globals__[n], True) for n in code.co_names if n in fn.__globals__)
    yield from ((f"{fn.__name__}.{key}", item, True) for key, item in vars(fn).items())
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents, True
        except ValueError:
            continue  # It has not been assigned yet.


def _describe(value: Any) -> tuple[str, Any] | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return "generator", value.getstate()
    if isinstance(value, np.random.Generator):
        return "generator", value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        _, words, *rest = value.get_state()
        return "generator", (np.asarray(words).tobytes(), rest)
    if type(value) is getattr(sys.modules.get("torch"), "Generator", None):
        return "generator", value.get_state().numpy().tobytes()
    if isinstance(value, int | itertools.count) and not isinstance(value, bool):
        return "counter", value
    if isinstance(value, float | bool):
        return "value", value
    if isinstance(value, list | deque | set):
        return "collection", len(value)
    if frameworks.is_array(value) and np.prod(value.shape) <= _MOST_ELEMENTS:
        try:
            return "array", frameworks.to_numpy(value).tolist()
        except (TypeError, RuntimeError):
            return None  # Sparse, sharded or already given up to a compiled step.
    return None


def _short(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES) or filename in ("<string>", "<stdin>")


@functools.cache
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (file is not None and _is_users(file))
