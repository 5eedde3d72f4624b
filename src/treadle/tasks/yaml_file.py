"""A YAML file and `KEY=VALUE` arguments, as dicts, lists and text.

Only the parser is used. YAML's own guesses would make `3e-4` a string, and `no` and `007` something
else, so what an unquoted value means is left to the annotation that it is checked against.
"""

import copy
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from treadle.errors import UsageError

_MOST_BYTES = 1 << 20
_MOST_VALUES = 10_000
_MOST_DEPTH = 15
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}
# Each is looked for in the file up to the end of the line with the error.
_CAUSES = {
    rb"(?m)^ *\t.*\n?\Z": "Indent with spaces, not tabs",
    rb"(?m)^```": "Remove the lines with ```",
    rb"(?m)(^ *|:)\xc2\xa0": "Replace the no-break spaces with plain ones",
}


class Unquoted(str):
    """Text without quotes, which may also stand for a number, a truth value or null."""


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Name a YAML file.") from None
    if len(content) > _MOST_BYTES:
        raise UsageError(f"{path} is over 1 MB. It should hold settings, and name the data files.")
    values = parse(content, str(path))
    if not isinstance(values, dict):
        raise UsageError(f"{path} holds no settings. Write lines such as `task: classification`.")
    return values


def parse(content: bytes, source: str) -> Any:
    """The one document in `content`. `source` names it in errors."""
    try:
        return _Builder(yaml.parse(content, yaml.CBaseLoader), source).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        text = b"".join(content.splitlines(keepends=True)[: line + 1])
        problem = f"{error.problem} {error.context or ''}".strip()
        if error.context_mark and error.context_mark.line != line:
            problem += f" that starts on line {error.context_mark.line + 1}"
        found = (advice for pattern, advice in _CAUSES.items() if re.search(pattern, text))
        advice = next(found, "Check the indents and the quotes")
        raise UsageError(f"{source}, line {line + 1}, is not YAML: {problem}. {advice}.") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise UsageError(
            f"{source}, line {line}, is not text in UTF-8: {error.reason}. Save it as UTF-8."
        ) from None


class _Builder:
    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events, self._source = events, source
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(first := next(self._events), ())
                if found and value:
                    raise self._error(first, "a second document starts. Remove the `---`")
                found = found or value
        return found

    def _value(self, event: Any, path: tuple[str, ...]) -> Any:
        before, is_alias = self._count, isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor not in self._anchors:
            raise self._error(event, f"no &{event.anchor} ends before it. Put text in quotes")
        self._count += self._anchors[event.anchor][1] if is_alias else 1
        if self._count > _MOST_VALUES or len(path) > _MOST_DEPTH:
            limits = f"{_MOST_VALUES:,} values or {_MOST_DEPTH} levels"
            raise self._error(event, f"the settings go past {limits}. Leave the data out")
        if is_alias:
            return self._copied(self._anchors[event.anchor][0], event, len(path))
        if event.tag is not None and event.tag not in _TAGS:
            tag = event.tag.replace(_STANDARD, "!!")
            raise self._error(event, f"the tag {tag} is not supported. Write a plain value")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.tag == f"{_STANDARD}str" if event.tag else event.style
            value = event.value if is_text else Unquoted(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*path, str(n))) for n, item in enumerate(self._items())]
        else:
            value = self._mapping(path)
        if event.anchor is not None:
            self._anchors[event.anchor] = (value, self._count - before)
        return value

    def _copied(self, value: Any, event: Any, depth: int) -> Any:
        if depth > _MOST_DEPTH:
            raise self._error(event, f"the settings go past {_MOST_DEPTH} levels. Nest them less")
        if isinstance(value, dict):
            return {key: self._copied(item, event, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._copied(item, event, depth + 1) for item in value]
        return value

    def _items(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, path: tuple[str, ...]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for event in self._items():
            if not isinstance(key := self._value(event, (*path, "")), str):
                raise self._error(event, "a key is a list or a section. Put text in quotes")
            if key in found:
                raise self._error(event, f"{'.'.join((*path, key))} is given twice. Remove one")
            found[key] = value = self._value(next(self._events), (*path, key))
            if key == "<<" and not all(isinstance(each, dict) for each in _as_list(value)):
                raise self._error(event, "`<<` merges sections only. Write `<<: *name`")
        for merged in _as_list(found.pop("<<", [])):
            found = merged | found
        return found

    def _error(self, event: Any, problem: str) -> UsageError:
        return UsageError(f"{self._source}, line {event.start_mark.line + 1}: {problem}.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def parse_override(argument: str) -> tuple[str, Any]:
    """The key and the value of `optimizer.lr=3e-4`."""
    key, equals, text = argument.partition("=")
    if not equals or not all(key.split(".")) or key.count(".") >= _MOST_DEPTH:
        raise UsageError(f"{argument!r} is not KEY=VALUE. Write it as in optimizer.lr=3e-4.")
    if text.startswith(("[", "{", '"', "'")):
        return key, parse(text.encode(errors="surrogateescape"), f"The value of {key}")
    # The shell has taken the quotes off, so a `#` or a `: ` is a part of the text.
    return key, Unquoted(text) if text else ""


def as_text(value: Any) -> str:
    """The reverse: what to write after `KEY=`."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_text(k)}: {as_text(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_text, value))}]"
    is_bare = isinstance(value, Unquoted) and re.fullmatch(r"[\w.+/~-]*", value)
    return str(value or "null") if is_bare else json.dumps(value, ensure_ascii=False)


def overridden(values: dict[str, Any], overrides: list[tuple[str, Any]]) -> dict[str, Any]:
    """A copy with each value under its dotted key. Sections are made as they are needed."""
    values = copy.deepcopy(values)
    for key, value in overrides:
        _assign(values, key, copy.deepcopy(value), "")
    return values


def _assign(section: Any, key: str, value: Any, path: str) -> None:
    name: Any
    name, _, rest = key.partition(".")
    if isinstance(section, list):
        if not (name.isdecimal() and int(name) < len(section)):
            raise UsageError(f"{path[:-1]} is a list with no item {name}. Give the whole list.")
        name = int(name)
    else:
        # The keys of a search's space hold dots themselves, and a file's name may.
        known = (each for each in section if f"{key}.".startswith(f"{each}."))
        name = max(known, key=len, default=key if path == "search.space." else name)
        rest = key[len(name) + 1 :]
        section.setdefault(name, {})
    if not rest:
        section[name] = value
        return
    if not isinstance(section[name], dict | list):
        section[name] = {}
    _assign(section[name], rest, value, f"{path}{name}.")
