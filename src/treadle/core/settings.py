"""Settings by name: a user's `config`, how two sets differ, and which changes are allowed."""

import enum
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.core import frameworks
from treadle.errors import UsageError
from treadle.errors.redaction import is_secret, redacted_setting

_MOST_LISTED = 6
_MOST_SETTINGS = 10_000
_MOST_DEPTH = 16
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Change:
    """`allow_changes` may give the `name`, a part of it, or the `group`."""

    name: str
    group: str
    text: str


class Allowed:
    """What `Run(allow_changes=)` says."""

    def __init__(self, given: Any) -> None:
        names = [given] if isinstance(given, str) else given
        is_list = isinstance(names, list | tuple | set) and all(isinstance(n, str) for n in names)
        if not (is_list or isinstance(given, bool)):
            raise UsageError(
                f"allow_changes is True or a list of names, as in ['clip_norm'], not {given!r}."
            )
        self._all = given is True
        self._patterns = [rf"(?<!\w){re.escape(n)}(?!\w)" for n in names if n] if is_list else []

    def __call__(self, name: str, group: str = "") -> bool:
        found = (re.search(each, name) or re.fullmatch(each, group) for each in self._patterns)
        return self._all or any(found)


def changes(old: Mapping[str, Any], new: Mapping[str, Any], group: str) -> list[Change]:
    """A name on one side only is no change: libraries gain options from version to version."""
    return [
        Change(name, group, f"{name} was {old[name]!r} and is now {new[name]!r}")
        for name in old
        if name in new and not same(old[name], new[name])
    ]


def same(old: Any, new: Any) -> bool:
    """Equal, but for rounding."""
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=_ROUNDING) or (math.isnan(old) and math.isnan(new))
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(same, old, new))
    return bool(old == new)


def listed(found: Sequence[Change]) -> str:
    more = [f"and {len(found) - _MOST_LISTED} more"] if len(found) > _MOST_LISTED else []
    return "; ".join([each.text for each in found[:_MOST_LISTED]] + more)


def names_to_allow(found: Iterable[Change]) -> str:
    """The argument for `allow_changes` that covers these."""
    names = list(dict.fromkeys("lr" if "(lr)" in each.name else each.name for each in found))
    return repr(names) if len(names) <= _MOST_LISTED else "True"


def is_path(value: Any, name: str = "") -> bool:
    """Whether it says where something is, which may move. A model's name, `org/name`, does not."""
    if isinstance(value, list):
        return any(map(is_path, value))
    if isinstance(value, str) and re.search(r"(dir|directory|folder|root)$", name):
        return True
    return isinstance(value, str) and bool(re.match(r"\.{0,2}/|~|\w+://", value))


def read_config(config: Any) -> dict[str, Any]:
    """Plain values under dotted names, such as `config.model.width`, without secrets."""
    if not isinstance(config, Mapping | None):
        raise UsageError(
            f"config must be a dict of your settings, not a {type(config).__name__}. Write "
            "config=vars(args), or config=dataclasses.asdict(settings)."
        )
    found = {}
    for name, value in _plain_items("config", config or {}, _MOST_DEPTH):
        found[name] = redacted_setting(name, value)
        if len(found) > _MOST_SETTINGS:
            raise UsageError(f"config has over {_MOST_SETTINGS:,} settings. Leave the data out.")
    return found


def secrets_in(config: Mapping[str, Any] | None) -> list[str]:
    """The values that `read_config` hides whole. An error's text may quote them."""
    found = _plain_items("config", config or {}, _MOST_DEPTH)
    return [str(value) for name, value in found if is_secret(name, value)]


def as_given(config: Mapping[Any, Any], read: Mapping[str, Any], name: str = "config") -> Any:
    """What `read_config` has `read` of a `config`, in the dicts that it came in."""
    return {
        str(key): read[full] if (full := f"{name}.{key}") in read else as_given(item, read, full)
        for key, item in config.items()
    }


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Plain values in nested dicts, under dotted names."""
    found: dict[str, Any] = {}
    for name, value in config.items():
        inner = flattened(value) if isinstance(value, dict) else None
        found |= {name: value} if inner is None else {f"{name}.{k}": v for k, v in inner.items()}
    return found


def _plain_items(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and depth:
        for key, item in value.items():
            yield from _plain_items(f"{name}.{key}", item, depth - 1)
    else:
        yield name, _plain(name, value, depth)


def _plain(name: str, value: Any, depth: int) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.path.join(".", os.fsdecode(value))
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, type) or hasattr(value, "__code__"):
        return value.__name__
    sized = hasattr(value, "__len__") and getattr(value, "ndim", None) != 0
    large = sized and len(value) > _MOST_SETTINGS
    if depth and not large:
        if hasattr(value, "tolist"):
            return _plain(name, value.tolist(), depth - 1)
        if isinstance(value, str) or any(each.take_apart(value) for each in frameworks.loaded()):
            return str(value)
        if isinstance(value, Mapping):
            return {str(key): _plain(name, item, depth - 1) for key, item in value.items()}
        if isinstance(value, Sequence | set | frozenset):
            items = [_plain(name, item, depth - 1) for item in value]
            return items if isinstance(value, Sequence) else sorted(items, key=repr)
    raise UsageError(
        f"{name} is a {type(value).__name__}, which cannot be stored as a setting. Give numbers, "
        "strings and paths, in short lists and dicts, or leave it out."
    )
