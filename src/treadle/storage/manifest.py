"""`manifest.json`: a checkpoint's table of contents, which carries its own checksum."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from treadle.errors import StorageError, UsageError
from treadle.storage import schema, untrusted

FORMAT = 1
NAME = "manifest.json"
MODEL = "model.safetensors"
STATE = "state.safetensors"
FROZEN = "frozen"
MOST_BYTES = 256 << 20

OWN_FILE = re.compile(r"manifest\.json|(model|state|shard-\d{5})\.safetensors")
FROZEN_FILE = re.compile(r"frozen/[0-9a-f]{32}\.safetensors")

_MARK = b' "checksum": '
_VERSION = re.compile(rb'\s*\{\s*"format"\s*:\s*(\d{1,20})')
_HEAD_BYTES = 64


class Damaged(StorageError):
    """A checkpoint's files are not as they were written."""


def shard_file(rank: int) -> str:
    return f"shard-{rank:05d}.safetensors"


def to_bytes(fields: dict[str, Any]) -> bytes:
    """One line per field, and last the SHA-256 of all that comes before it."""
    entries = {"format": FORMAT, **fields}.items()
    try:
        lines = {name: json.dumps(value, allow_nan=False) for name, value in entries}
        if (size := sum(map(len, lines.values()))) <= MOST_BYTES:
            body = "".join(f' "{name}": {line},\n' for name, line in lines.items())
            size = len(content := _sealed(f"{{\n{body}".encode()))
        if size > MOST_BYTES:
            largest = max(lines, key=lambda name: len(lines[name]))
            raise ValueError(f"{_too_large(size)}, with {largest!r} as its largest part")
        # What could not be read back must fail now, while the older checkpoints are still there.
        _check(untrusted.loads(content))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"The run's state cannot be saved, because its manifest could not be read back: "
            f"{error}. Keep long or deeply nested state in flat arrays, which go to another file."
        ) from None
    return content


def _sealed(body: bytes) -> bytes:
    return body + _MARK + f'"{hashlib.sha256(body).hexdigest()}"\n}}\n'.encode()


def read(checkpoint: Path) -> dict[str, Any]:
    """The manifest's fields, once they are known to have the form that `schema` describes."""
    path = untrusted.plain_file(checkpoint / NAME)
    try:
        with path.open("rb") as file:
            # A later format may have other limits and another checksum, so this comes first.
            if version := _VERSION.match(file.read(_HEAD_BYTES)):
                check_version(int(version[1]), checkpoint)
            if (size := file.seek(0, os.SEEK_END)) > MOST_BYTES:
                raise Damaged(f"{path} is refused, as {_too_large(size)}")
            file.seek(0)
            content = file.read(size)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    try:
        fields: dict[str, Any] = untrusted.loads(content)
    except ValueError as error:
        raise Damaged(f"{path} is not a whole manifest: {error}") from None
    check_version(fields.get("format") if isinstance(fields, dict) else None, checkpoint)
    if content != _sealed(content.rpartition(_MARK)[0]):
        raise Damaged(f"{path} does not match its checksum")
    try:
        _check(fields)
    except schema.Misfit as misfit:
        raise Damaged(f"{path} is not as Treadle writes it: {misfit}") from None
    return fields


def check_version(version: object, where: object) -> None:
    """A newer format is no damage, so its error must make nothing fall back or be set aside."""
    if isinstance(version, int) and version > FORMAT:
        raise StorageError(
            f"{where} has format version {version}, and this Treadle reads up to {FORMAT}. "
            "Upgrade Treadle."
        )


def _check(fields: dict[str, Any]) -> None:
    schema.check(fields)
    for name in fields["files"]:
        if name == NAME or not (OWN_FILE.fullmatch(name) or FROZEN_FILE.fullmatch(name)):
            raise schema.Misfit(f"it lists the unknown file {name!r}")


def _too_large(size: int) -> str:
    return f"it has {size:,} bytes, and the limit is {MOST_BYTES >> 20} MiB"
