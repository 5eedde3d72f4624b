"""State as JSON, with no pickle. What JSON lacks is an object whose `$` names its type."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from treadle.core import frameworks
from treadle.errors import UsageError

_ArrayEncoder = Callable[[Any], dict[str, Any]]
"""Takes an array and returns the reference that stands for it."""
_NodeDecoder = Callable[[dict[str, Any]], Any]

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}


def encode(value: Any, where: str, store: _ArrayEncoder) -> Any:
    """`value` as JSON. `where` names it in the error for a value that cannot be stored."""
    try:
        return _encode(value, where, store)
    except RecursionError:
        raise UsageError(
            f"{where} contains itself or is nested too deeply to be stored. Make it flat."
        ) from None


def _encode(value: Any, where: str, store: _ArrayEncoder) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
    if kind is list:
        return [_encode(item, f"{where}[{i}]", store) for i, item in enumerate(value)]
    if kind is dict and all(type(key) is str and key != "$" for key in value):
        return {key: _encode(item, f"{where}[{key!r}]", store) for key, item in value.items()}
    if kind in _SEQUENCES.values():
        return {"$": kind.__name__, "items": _encode(list(value), where, store)}
    if kind is deque:
        return {"$": "deque", "items": _encode(list(value), where, store), "maxlen": value.maxlen}
    default = kind is defaultdict and value.default_factory in _FACTORIES.values()
    if default or kind in _MAPPINGS.values():
        items = [
            [_encode(key, f"a key of {where}", store), _encode(item, f"{where}[{key!r}]", store)]
            for key, item in value.items()
        ]
        factory = {"factory": value.default_factory.__name__} if default else {}
        return {"$": kind.__name__, "items": items, **factory}
    if kind is bytes:
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if kind is complex:
        return {"$": "complex", "value": repr(value)}
    if isinstance(value, PurePath):
        return {"$": "path", "value": str(value)}
    is_numpy = isinstance(value, np.ndarray | np.generic)
    if is_numpy and value.dtype.kind not in "OVT" and not isinstance(value, np.ma.MaskedArray):
        array = store(np.asarray(value))
        return array if isinstance(value, np.ndarray) else {"$": "scalar", "value": array}
    for framework in frameworks.loaded():
        if (taken := framework.take_apart(value)) is not None:
            parts = _encode(taken[1], where, store)
            return {"$": "parts", "kind": framework.NAME, "tag": taken[0], "value": parts}
    if frameworks.owner(value):
        return store(value)
    raise UsageError(
        f"{where} is a {kind.__qualname__}, which cannot be stored without pickle. State may "
        "hold arrays, numbers, strings, bytes and None, in lists, tuples, sets and dicts."
    )


def check_storable(value: Any, where: str) -> None:
    """Raise the error that saving `value` would, without copying anything."""
    encode(value, where, lambda array: {"$": "array"})


def decode(tree: Any, load: _NodeDecoder) -> Any:
    """The reverse of `encode`. `load` turns a reference into its array."""

    def put_together(node: dict[str, Any]) -> Any:
        parts = frameworks.read_whole(decode(node["value"], load))
        return frameworks.named(node["kind"]).put_together(node["tag"], parts)

    def scalar(node: dict[str, Any]) -> Any:
        return load(node["value"])[()]

    return _decode(tree, {"array": load, "scalar": scalar, "parts": put_together})


def outline(tree: Any, visit: _NodeDecoder = id) -> Any:
    """As `decode`, with no file and no framework. `visit` is shown each array's reference.

    An array of one number becomes NaN, and any other array or value of a framework None.
    """

    def load(reference: dict[str, Any]) -> float | None:
        visit(reference)
        return None if reference["shape"] else math.nan

    def visit_parts(node: dict[str, Any]) -> None:
        outline([node["kind"], node["tag"], node["value"]], visit)

    return _decode(
        tree, {"array": load, "scalar": lambda n: load(n["value"]), "parts": visit_parts}
    )


def _decode(tree: Any, arrays: Mapping[str, _NodeDecoder]) -> Any:
    """A tag only ever chooses from the fixed tables here, so a file can call nothing else."""
    if isinstance(tree, list):
        return [_decode(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if (tag := tree.get("$")) is None:
        return {key: _decode(item, arrays) for key, item in tree.items()}
    if tag in arrays:
        return arrays[tag](tree)
    content = _decode(tree["items" if "items" in tree else "value"], arrays)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    if tag == "defaultdict":
        return defaultdict(_FACTORIES[tree["factory"]], content)
    if tag == "deque":
        return deque(content, tree["maxlen"])
    return _FROM_CONTENT[tag](content)


_FROM_CONTENT: dict[str, Callable[[Any], Any]] = {
    **_SEQUENCES,
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "path": Path,
}
