"""Reading files that anyone may have written: within limits, and with only our own errors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import StorageError, TreadleError

MOST_LEVELS = 100
MOST_DIGITS = 4300

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_BLOCK = 1 << 20

# What Python, NumPy and the frameworks raise for a value of the wrong form.
_MISFITS = (
    ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError,
    ValueError,
)  # fmt: skip


def plain_file(path: Path) -> Path:
    """`path`, unless it is a link, which may lead anywhere, or a FIFO or device, which may hang."""
    if path.is_symlink():
        raise StorageError(
            f"{path} is a symbolic link, and Treadle follows none among a run's files. If you "
            "trust it, put a copy in its place, as `cp -rL` does."
        )
    if path.exists() and not path.is_file():
        raise StorageError(f"{path} is not a plain file, so Treadle did not make it. Remove it.")
    return path


def loads(content: bytes) -> Any:
    """The JSON in `content`. Raises `ValueError` if it is none, or is past a limit."""
    # Python's decoder overflows the C stack in a program that has raised the recursion limit.
    if content.count(b"[") + content.count(b"{") > MOST_LEVELS and _too_deep(content):
        raise ValueError(f"it is nested more than {MOST_LEVELS} levels deep")
    text = content.decode().removeprefix("\ufeff")
    return _decode(text) if len(text) <= MOST_DIGITS else json.loads(text, parse_int=_integer)


_decode = json.JSONDecoder().decode


def _integer(digits: str) -> int:
    """Converting takes quadratic time, and a program may have lifted Python's own limit."""
    if len(digits) > MOST_DIGITS:
        raise ValueError(f"it has an integer of more than {MOST_DIGITS:,} digits")
    return int(digits)


def _too_deep(content: bytes) -> bool:
    marks = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    depth, quoted = 0, False
    for start in range(0, len(marks), _BLOCK):
        block = np.frombuffer(marks[start : start + _BLOCK], np.uint8)
        quotes = block == ord('"')
        in_string = np.logical_xor.accumulate(quotes) ^ quoted
        moves = np.where((block == ord("[")) | (block == ord("{")), 1, -1)
        depths = depth + np.cumsum(moves * ~(quotes | in_string))
        if depths.max() > MOST_LEVELS:
            return True
        depth, quoted = int(depths[-1]), bool(in_string[-1])
    return False


@contextmanager
def understood(checkpoint: object) -> Iterator[None]:
    """Around the use of a checkpoint's values, whose form only their user knows."""
    try:
        yield
    except TreadleError:
        raise
    except _MISFITS as error:
        raise StorageError(
            f"The state in {checkpoint} cannot be loaded ({type(error).__name__}: {error}). It "
            "was edited, or does not fit this program. Use another checkpoint."
        ) from error
