"""What commands print: lines for people, strict JSON for programs, and errors."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from treadle.errors import TreadleError
from treadle.errors.redaction import clean_line, redacted


@contextmanager
def explaining() -> Iterator[None]:
    """End a command that cannot run with a message and status 2."""
    try:
        yield
    except BrokenPipeError:
        raise  # Typer ends quietly when a reader such as `head` has had enough.
    except TreadleError as error:
        remark(str(error))
        raise typer.Exit(2) from None
    except OSError as error:
        remark(f"{error}. Check the path and its permissions.")
        raise typer.Exit(2) from None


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


def print_json(data: Any) -> None:
    typer.echo(as_json(each_string(data, redacted)))


def each_string(data: Any, change: Callable[[str], str]) -> Any:
    """Plain data with its strings changed. Keys stay, so that no two become one."""
    if isinstance(data, dict):
        return {key: each_string(item, change) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [each_string(item, change) for item in data]
    return change(data) if isinstance(data, str) else data


def as_json(data: Any) -> str:
    """One line of strict JSON. Numbers that it lacks are strings, as in the history."""
    try:
        return json.dumps(data, allow_nan=False)
    except ValueError:
        return json.dumps(_strict(data), allow_nan=False)


def _strict(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _strict(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_strict(item) for item in data]
    return json.dumps(data) if isinstance(data, float) and not math.isfinite(data) else data


def listed(names: Iterable[str], most: int = 8) -> str:
    """The first few names, and how many more there are."""
    every = list(names)
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more
