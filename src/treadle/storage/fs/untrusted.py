"""JSON that anyone may write or read: parsed within limits, and written strictly.

The parser is Python's: msgspec's refuses the lone surrogates that a stored string may hold.
"""

import itertools
import json
import math
import re
from typing import Any

_MOST_LEVELS = 100
_MOST_DIGITS = 4300

# As signed bytes, an opening bracket becomes 1 and a closing one -1.
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def loads(content: bytes) -> Any:
    """The JSON in `content`. Raises `ValueError` if it is none, or is past a limit."""
    # Both parsers overflow the C stack in a program that has raised the recursion limit.
    if _is_too_deep(content):
        raise ValueError(f"it is nested more than {_MOST_LEVELS} levels deep")
    return _decode(content.decode().removeprefix("\ufeff"))


def as_strict(value: Any) -> Any:
    """A number that JSON lacks as the string that stands for it, and any other value as it is."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _is_too_deep(content: bytes) -> bool:
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_DEPTH_CHANGES, _NOT_STRUCTURE).replace(b'""', b"")
    outside_strings = re.sub(rb'"[^"]*"?', b"", marks)
    return _MOST_LEVELS + 1 in itertools.accumulate(memoryview(outside_strings).cast("b"))


def _integer(digits: str) -> int:
    """Converting takes quadratic time, and a program may have lifted Python's own limit."""
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"it has an integer of more than {_MOST_DIGITS:,} digits")
    return int(digits)


_decode = json.JSONDecoder(parse_int=_integer).decode
