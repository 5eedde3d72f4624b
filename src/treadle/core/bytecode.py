"""Reading a function without running it: the names in its code, and the values that it holds."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

Instruction = tuple[str, Any]
"""An operation's name, and its argument."""


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> list[Instruction]:
    """Those of the code, and of the functions that it makes. Cross-validation stores their hash."""
    listed = []
    for each in dis.get_instructions(code):
        if isinstance(value := each.argval, CodeType):
            listed += instructions(value)
        else:
            unordered = isinstance(value, frozenset)
            listed.append((each.opname, sorted(map(repr, value)) if unordered else value))
    return listed


@functools.lru_cache(maxsize=4096)
def names(code: CodeType, *operations: str) -> frozenset[str]:
    """The names and strings that are given to the operations whose own names have one of these."""
    named = (pair for pair in instructions(code) if type(pair[1]) is str)
    return frozenset(name for used, name in named if any(each in used for each in operations))


def attributes_read(code: CodeType) -> frozenset[str]:
    return names(code, "LOAD_ATTR", "LOAD_METHOD")


def names_in(code: CodeType) -> list[str]:
    """All globals and attributes that the code mentions, in order."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*dict.fromkeys([*code.co_names, *(name for each in inner for name in names_in(each))])]


def closure(fn: FunctionType) -> Iterator[tuple[str, Any, CellType]]:
    """The name, value and cell of each variable of its closure that has a value."""
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents, cell


def defaults(fn: FunctionType) -> list[tuple[str, Any]]:
    """Its parameters' defaults: the positional ones from last to first, then the keywords."""
    parameters = reversed(fn.__code__.co_varnames[: fn.__code__.co_argcount])
    positional = zip(parameters, reversed(fn.__defaults__ or ()), strict=False)
    return [*positional, *(fn.__kwdefaults__ or {}).items()]


def function_of(member: Any) -> Any:
    """The function in a property, a static method or a class method. Others pass through."""
    if isinstance(member, property):
        return member.fget
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def attribute_steps(kind: type) -> Iterator[list[Instruction]]:
    """For each method but the constructor, its own instructions."""
    for base in kind.__mro__:
        for name, method in vars(base).items():
            if isinstance(method, FunctionType) and name != "__init__":
                steps = dis.get_instructions(inspect.unwrap(method))
                yield [(each.opname, each.argval) for each in steps]


@functools.lru_cache(maxsize=256)
def guards_of(kind: type, name: str) -> set[str]:
    """The attributes that a method tests, and sets where it sets `name`: a cache's key."""
    guards: set[str] = set()
    for steps in attribute_steps(kind):
        stored = {attribute for operation, attribute in steps if operation == "STORE_ATTR"}
        tested: set[str] = set()
        for operation, attribute in steps if name in stored else ():
            if operation == "LOAD_ATTR":
                tested.add(attribute)
            elif operation.startswith("STORE") or "JUMP" in operation:
                guards |= tested & stored if "IF" in operation else set()
                tested = set()
    return guards
