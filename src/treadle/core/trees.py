"""Walking nested mappings, sequences and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def map_leaves(fn: Callable[[Any], Any], tree: Any, atoms: type | tuple[type, ...] = ()) -> Any:
    """Rebuild `tree` with `fn` applied to each leaf. Instances of `atoms` count as leaves."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_leaves(fn, item, atoms) for item in tree])
    if isinstance(tree, atoms):
        return fn(tree)
    if isinstance(tree, Mapping):
        items = {key: map_leaves(fn, item, atoms) for key, item in tree.items()}
        if kind is dict or not isinstance(tree, MutableMapping):
            return items
        same = copy.copy(tree)
        for key, item in items.items():
            same[key] = item
        return same
    if isinstance(tree, tuple | list):
        values = [map_leaves(fn, item, atoms) for item in tree]
        return kind(*values) if hasattr(tree, "_fields") else kind(values)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        twin = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(twin, field.name, map_leaves(fn, getattr(tree, field.name), atoms))
        return twin
    return fn(tree)


def leaves(tree: Any, atoms: type | tuple[type, ...] = ()) -> list[Any]:
    """The leaves of `tree`, in order."""
    found: list[Any] = []

    def visit(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(visit, tree, atoms)
    return found
