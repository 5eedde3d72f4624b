"""What commands print: lines for people, strict JSON for programs, and errors."""

import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

import typer

from treadle.core.trees import map_leaves
from treadle.errors.redaction import clean_line, redacted
from treadle.storage.fs.untrusted import as_strict


def say(lines: Iterable[str]) -> None:
    """Print lines that may hold users' text, which cannot steer the terminal."""
    typer.echo("\n".join(map(shown, lines)))


def remark(text: str) -> None:
    """Print an error or a warning, apart from the data."""
    typer.echo(shown(text), err=True)


def shown(text: str) -> str:
    """`text` with all that the terminal would obey, or could not encode, spelt out."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return clean_line(text).encode(encoding, "backslashreplace").decode(encoding)


def result(data: Any, lines: Iterable[str], as_json: bool) -> None:
    """Print what a command has found, for a program or for a person."""
    if as_json:
        typer.echo(to_json(each_string(data, redacted)))
    else:
        say(lines)


def each_string(data: Any, change: Callable[[str], str]) -> Any:
    """Plain data with its strings changed. Keys stay, so that no two become one."""
    return map_leaves(lambda v: change(v) if isinstance(v, str) else v, data, (str, int, float))


def to_json(data: Any) -> str:
    """One line of strict JSON. Numbers that it lacks are strings, as in the history."""
    return json.dumps(map_leaves(as_strict, data, (str, int, float)), allow_nan=False)


def as_cell(text: str) -> str:
    """Text for a CSV file. A spreadsheet never takes a cell after an apostrophe for a formula."""
    line = clean_line(text)
    return f"'{line}" if line.lstrip().startswith(("=", "+", "-", "@")) else line


def listed(names: Iterable[str], most: int = 8) -> str:
    """The first few names, and how many more there are."""
    every = list(names)
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more
