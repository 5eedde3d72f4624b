"""The globals and closures that a model's own code reads, which a compiled step has built in."""

import argparse
import dis
import functools
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

_MOST_OBJECTS, _MOST_ITEMS = 1000, 64
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, keras.layers.Layer)


def is_installed(kind: Any) -> bool:
    """Whether a class, a function or a module is a library's, and not the script's."""
    module = str(kind.__name__ if isinstance(kind, types.ModuleType) else kind.__module__)
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    top = module.partition(".")[0]
    known = top in ("keras", "treadle") or top in sys.stdlib_module_names
    return known or bool(re.search(r"(site|dist)-packages", file))


def readers(roots: Iterable[Any]) -> list[Callable[[], Any]]:
    """A function for each value that the code of these objects can reach, but their attributes."""
    found: list[Callable[[], Any]] = []
    queue = list(roots)
    own = set(map(id, queue))
    seen: set[int] = set()
    names: set[str] = set()
    objects: list[Any] = []
    for value in queue:
        if id(value) in seen or len(seen) > len(own) + _MOST_OBJECTS:
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            new = [] if is_installed(value) else list(_read_by(value, names))
            found += new
            queue += [read() for read in new]
        elif isinstance(value, types.MethodType):
            queue += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            queue += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            queue += items if len(value) <= _MOST_ITEMS else ()
        elif isinstance(value, type | types.ModuleType):
            objects += [] if is_installed(value) else [value]
        elif id(value) in own or isinstance(value, _NAMESPACES) or not is_installed(type(value)):
            attributes = getattr(value, "__dict__", {})
            queue += [*_methods(type(value)), *attributes.get("_layers", ())]
            queue += [item for name, item in attributes.items() if name[0] != "_"]
            objects += [] if id(value) in own else [value]
    for each in objects:
        # A library's layer reads attributes that the script's code does not name.
        layer = isinstance(each, keras.layers.Layer)
        attributes = getattr(each, "__dict__", {})
        wanted = names | {"_trainable", *_arguments(type(each))} if layer else names
        found += [functools.partial(attributes.get, n) for n in attributes if n in wanted]
    return found


def _methods(kind: type) -> list[Any]:
    own = (vars(base).items() for base in kind.__mro__ if not is_installed(base))
    return [
        getattr(member, "fget", None) or getattr(member, "__func__", member)
        for members in own
        for name, member in members
        if isinstance(member, types.FunctionType | property | staticmethod)
        and name not in ("__init__", "build")
    ]


def _arguments(kind: Any) -> tuple[str, ...]:
    return tuple(getattr(getattr(kind.__init__, "__code__", None), "co_varnames", ()))


def _read_by(fn: types.FunctionType, names: set[str]) -> Iterator[Callable[[], Any]]:
    """Its cells and its globals. The attributes that it names are added to `names`."""
    for cell in fn.__closure__ or ():
        yield functools.partial(_contents, cell)
    codes = [fn.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        names.update(code.co_names)
        named = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
        for name in named & fn.__globals__.keys():
            yield functools.partial(fn.__globals__.get, name)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
