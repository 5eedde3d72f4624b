"""A file's values as a run's `config`: reading them back, and how a later file differs."""

import contextlib
import dataclasses
import filecmp
import os
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from treadle.core.settings import Change, is_path, read_config, same
from treadle.errors import UsageError
from treadle.storage.checkpoint.reader import StoredCheckpoint, manifest_path
from treadle.storage.fs import file_io
from treadle.storage.fs.locations import Location
from treadle.storage.rundir.directory import RunDirectory

_PREFIX = "config."


def stored_config(path: Location) -> dict[str, Any]:
    """The `config` of a run or a checkpoint, in nested dicts.

    Of a file, it has `task`, `seed`, `fit` and the task's arguments, with the defaults filled in
    and secrets masked. `checking.checked` makes a section's dataclass of its dict.
    """
    if (settings := stored_settings(path)) is None:
        raise UsageError(f"{path} holds no checkpoint. Name the directory of a run.")
    nested: dict[str, Any] = {}
    for name, value in settings.items():
        *sections, last = name.split(".")
        section = nested
        for each in sections:
            if not isinstance(section.get(each), dict):
                section[each] = {}
            section = section[each]
        section[last] = value
    return nested


def stored_settings(path: Location) -> dict[str, Any] | None:
    """The same under dotted names, or None if there is no checkpoint."""
    found: StoredCheckpoint | None
    if file_io.exists(manifest_path(path)):
        found = StoredCheckpoint(path)
    elif (found := RunDirectory(path).newest_valid(lambda stored: stored)[0]) is None:
        return None
    return _unprefixed(found.read("launch").get("config", {}))


def as_config(value: Any) -> Any:
    """Checked values as plain ones. A default that is none, such as a module, goes by its type."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return as_config(_fields(value))
    if isinstance(value, Mapping):
        return {str(key): as_config(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_config(item) for item in value]
    try:
        read_config({"value": value})
    except UsageError:
        with contextlib.suppress(TypeError):
            return msgspec.to_builtins(value)
        return type(value).__name__
    return value


def settings_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values as `stored_settings` would give them."""
    return _unprefixed(read_config(as_config(values)))


def differences(old: Mapping[str, Any], values: Mapping[str, Any]) -> Iterator[Change]:
    """How checked values differ from stored settings.

    Unlike a run's own comparison, it counts a key that a dict or an optional section has gained or
    lost. One that a task or a dataclass has gained or lost is a change of the code, not the file.
    """
    for name, value in values.items():
        before = {key: v for key, v in old.items() if f"{key}.".startswith(f"{name}.")}
        is_section = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if is_section and name not in before:
            yield from differences(before, {f"{name}.{k}": v for k, v in _fields(value).items()})
        elif before or isinstance(value, Mapping):
            now = settings_of({name: value})
            for key in {**before, **now}:
                was, new = before.get(key), now.get(key)
                if not (same(was, new) or _has_moved(was, new, key)):
                    yield Change(_PREFIX + key, "config", f"{key} was {was!r} and is now {new!r}")


def _has_moved(was: Any, now: Any, key: str) -> bool:
    """A path may change, unless both places are there and hold different things."""
    if not (is_path(was, key) and is_path(now, key)):
        return False
    if isinstance(was, list) and isinstance(now, list):
        is_each = (same(a, b) or _has_moved(a, b, key) for a, b in zip(was, now, strict=True))
        return len(was) == len(now) and all(is_each)
    was, now = os.path.expanduser(str(was)), os.path.expanduser(str(now))
    with contextlib.suppress(OSError):
        if os.path.isfile(was) and os.path.isfile(now):
            return filecmp.cmp(was, now)
        # A folder that is named as one, such as `cache_dir`, may be one that the task writes to.
        if not is_path("", key) and (old := _sizes(was)) and (new := _sizes(now)):
            return old == new
    return True


def _sizes(folder: str) -> dict[str, int]:
    with os.scandir(folder) as entries:
        shown = (each for each in entries if not each.name.startswith("."))
        return {each.name: each.stat().st_size for each in shown if each.is_file()}


def _fields(section: Any) -> dict[str, Any]:
    return {f.name: getattr(section, f.name) for f in dataclasses.fields(section) if f.init}


def _unprefixed(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(_PREFIX): value for name, value in settings.items()}
