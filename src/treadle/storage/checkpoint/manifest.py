"""`manifest.json`: a checkpoint's table of contents, which carries its own checksum."""

import hashlib
import json
import re
from typing import Any

import msgspec

from treadle.errors import StorageError, UsageError
from treadle.storage.checkpoint import schema
from treadle.storage.fs import untrusted

FORMAT = 2
NAME = "manifest.json"
MODEL = "model.safetensors"
STATE = "state.safetensors"
CHECKPOINTS = "checkpoints"
FROZEN = "frozen"
MOST_BYTES = 256 << 20

OWN_FILE = re.compile(r"manifest\.json|(model|state|shard-\d{5})\.safetensors")
FROZEN_FILE = re.compile(r"frozen/[0-9a-f]{32}\.safetensors")

_MARK = b' "checksum": '
_dumps = json.JSONEncoder(allow_nan=False, default=msgspec.to_builtins).encode


class Damaged(StorageError):
    """A checkpoint's files are not as they were written."""


def shard_file(rank: int) -> str:
    return f"shard-{rank:05d}.safetensors"


def to_bytes(fields: dict[str, Any]) -> bytes:
    """One line per field, and last the SHA-256 of all that comes before it."""
    unset = dict.fromkeys(("keep", "not_finite", "history_rows"))
    entries = {"format": FORMAT, **unset, "launch": {}, "inventory": {}, **fields}.items()
    try:
        lines = {name: _dumps(value) for name, value in entries}
        if (size := sum(map(len, lines.values()))) <= MOST_BYTES:
            body = "".join(f' "{name}": {line},\n' for name, line in lines.items())
            size = len(content := _sealed(f"{{\n{body}".encode()))
        if size > MOST_BYTES:
            largest = max(lines, key=lambda name: len(lines[name]))
            raise ValueError(f"{too_large(size)}, with {largest!r} as its largest part")
        # What could not be read back must fail now, while the older checkpoints are still there.
        check(untrusted.loads(content))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"The run's state cannot be saved, because its manifest could not be read back: "
            f"{error}. Keep long or deeply nested state in flat arrays, which go to another file."
        ) from None
    return content


def _sealed(body: bytes) -> bytes:
    return body + _MARK + f'"{hashlib.sha256(body).hexdigest()}"\n}}\n'.encode()


def is_sealed(content: bytes) -> bool:
    """Whether the bytes match the checksum that they end with."""
    return content == _sealed(content.rpartition(_MARK)[0])


def check(fields: dict[str, Any]) -> schema.Header:
    """Raise `schema.SchemaError` unless these are the fields of a manifest in the newest format."""
    header = schema.check(fields)
    for name in header.files:
        if name == NAME or not (OWN_FILE.fullmatch(name) or FROZEN_FILE.fullmatch(name)):
            raise schema.SchemaError(f"it lists the unknown file {name!r}")
    return header


def too_large(size: int) -> str:
    return f"it has {size:,} bytes, and the limit is {MOST_BYTES >> 20} MiB"
