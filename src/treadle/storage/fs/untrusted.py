"""Reading files that anyone may have written: within limits, and with only our own errors."""

import json
from typing import Any

import numpy as np

MOST_LEVELS = 100
MOST_DIGITS = 4300

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_BLOCK = 1 << 20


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
