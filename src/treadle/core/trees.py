"""Trees of data: nested mappings, tuples, lists and dataclasses. All else is a leaf.

To search the script's own objects, through attributes and closures, see `treadle.core.walk`.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

Atoms = type | tuple[type, ...]
"""Classes whose instances count as leaves."""


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """Each child after its key, index or field's name. None for a leaf."""
    if isinstance(node, tuple | list):
        return [*zip(getattr(node, "_fields", range(len(node))), node, strict=True)]
    if isinstance(node, Mapping):
        return [*node.items()]
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return None


def with_children(node: Any, values: Sequence[Any]) -> Any:
    """A node like this one that holds `values`, which are in the order of its `children`."""
    kind = type(node)
    if isinstance(node, tuple | list):
        return kind(*values) if hasattr(node, "_fields") else kind(values)
    if not isinstance(node, Mapping):
        twin = copy.copy(node)
        for field, value in zip(dataclasses.fields(node), values, strict=True):
            object.__setattr__(twin, field.name, value)
        return twin
    twin = copy.copy(node) if isinstance(node, MutableMapping) else {}
    for (key, _), value in zip(node.items(), values, strict=True):
        twin[key] = value
    return twin


def map_leaves(fn: Callable[[Any], Any], tree: Any, atoms: Atoms = ()) -> Any:
    """Rebuild `tree` with `fn` applied to each leaf."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_leaves(fn, item, atoms) for item in tree])
    if kind is dict:
        return {key: map_leaves(fn, item, atoms) for key, item in tree.items()}
    if isinstance(tree, atoms) or (inside := children(tree)) is None:
        return fn(tree)
    return with_children(tree, [map_leaves(fn, item, atoms) for _, item in inside])


def leaves(tree: Any, atoms: Atoms = ()) -> list[Any]:
    """The leaves of `tree`, in order."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return [leaf for item in tree for leaf in leaves(item, atoms)]
    if isinstance(tree, atoms) or (inside := children(tree)) is None:
        return [tree]
    return [leaf for _, item in inside for leaf in leaves(item, atoms)]
