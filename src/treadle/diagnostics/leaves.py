"""The arrays in a tree, by the names that they have in `model.safetensors`."""

import dataclasses
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import UsageError, choices

Path = tuple[str, ...]


def named(tree: Any) -> dict[str, Any]:
    """The floating-point arrays of `tree`, under their keys joined by dots."""
    found: dict[str, Any] = {}
    for path, leaf in _walk(tree, ()):
        if not _is_floating(leaf):
            continue
        if (name := ".".join(path)) in found:
            raise UsageError(f"Two arrays of the tree are both named {name!r}. Rename one.")
        found[name] = leaf
    return found


def fields(
    optimizer_state: Any, wanted: Sequence[str], parameters: Container[str]
) -> list[list[Any]]:
    """The arrays of each wanted field, wherever it lies in an optimizer's state."""
    found: dict[str, list[Any]] = {field: [] for field in wanted}
    known: dict[str, None] = {}
    for path, leaf in _walk(optimizer_state, ()) if wanted else ():
        # Optax repeats the parameters' tree under each field, and those keys are no fields.
        ends = (end for end in range(1, len(path)) if ".".join(path[end:]) in parameters)
        keys = [key for key in path[: next(ends, len(path))] if key and not key.isdigit()]
        known.update(dict.fromkeys(keys[-1:]))
        for field in found.keys() & keys:
            found[field].append(leaf)
    for field, arrays in found.items():
        if not arrays:
            raise no_such_field(field, list(known))
    return list(found.values())


def no_such_field(field: str, known: Sequence[str]) -> UsageError:
    return UsageError(
        f"optimizer_fields: the optimizer's state has no field {field!r}. {choices(field, known)}"
    )


def library(value: Any) -> str:
    """The package that defines an array's type, or the type that it derives from."""
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    return next((p for p in packages if p in ("keras", "torch", "tensorflow")), packages[0])


def _walk(tree: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, float):
        yield path, np.asarray(tree)
    elif library(tree) == "keras" and hasattr(tree, "value"):
        yield path, tree.value
    elif hasattr(tree, "dtype") and library(tree) != "flax" and not dataclasses.is_dataclass(tree):
        yield path, tree
    else:
        for keys, child in _children(tree):
            yield from _walk(child, (*path, *keys))


def _children(tree: Any) -> list[tuple[Path, Any]]:
    if isinstance(tree, Mapping):
        # A PyTorch optimizer's state is keyed by the parameters themselves.
        return [((str(k) if isinstance(k, str | int) else "",), v) for k, v in tree.items()]
    if isinstance(tree, tuple | list):
        keys = getattr(tree, "_fields", range(len(tree)))
        return [((str(key),), item) for key, item in zip(keys, tree, strict=True)]
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [((field.name,), getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    if hasattr(tree, "param_groups"):
        return [((), tree.state)]
    return _registered_children(tree)


def _registered_children(tree: Any) -> list[tuple[Path, Any]]:
    """Those of a class that is registered with JAX."""
    if (jax := sys.modules.get("jax")) is None:
        return []
    pairs = jax.tree_util.tree_leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    children = [(jax.tree_util.keystr(path, simple=True), child) for path, child in pairs if path]
    # Flax boxes an array in an object whose one child is `value`.
    boxed = [key for key, _ in children] == ["value"]
    return [(() if boxed else (key,), child) for key, child in children]


def _is_floating(array: Any) -> bool:
    return any(kind in str(array.dtype) for kind in ("float", "complex"))
