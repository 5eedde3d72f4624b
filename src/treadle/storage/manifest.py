"""`manifest.json`: a checkpoint's table of contents, which carries its own checksum."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from treadle.errors import StorageError

FORMAT = 1
NAME = "manifest.json"
MODEL = "model.safetensors"
STATE = "state.safetensors"
FROZEN = "frozen"

OWN_FILE = re.compile(r"manifest\.json|(model|state|shard-\d{5})\.safetensors")
FROZEN_FILE = re.compile(r"frozen/[0-9a-f]{32}\.safetensors")

_MARK = b' "checksum": '


class Damaged(StorageError):
    """A checkpoint's files are not as they were written."""


def shard_file(rank: int) -> str:
    return f"shard-{rank:05d}.safetensors"


def to_bytes(fields: dict[str, Any]) -> bytes:
    """One line per field, and last the SHA-256 of all that comes before it."""
    entries = {"format": FORMAT, **fields}.items()
    lines = [f' "{name}": {json.dumps(value, allow_nan=False)},\n' for name, value in entries]
    return _sealed(("{\n" + "".join(lines)).encode())


def _sealed(body: bytes) -> bytes:
    return body + _MARK + f'"{hashlib.sha256(body).hexdigest()}"\n}}\n'.encode()


def read(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / NAME
    try:
        content = path.read_bytes()
        fields: dict[str, Any] = json.loads(content)
        version = int(fields["format"])
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        raise Damaged(f"{path} is not a whole manifest") from None
    if version > FORMAT:
        raise StorageError(
            f"{checkpoint} has format version {version}, and this Treadle reads up to {FORMAT}. "
            "Upgrade Treadle."
        )
    if content != _sealed(content.rpartition(_MARK)[0]):
        raise Damaged(f"{path} does not match its checksum")
    return fields


def locate(checkpoint: Path, name: str) -> Path:
    """Where a file that the manifest lists lies. No name can lead out of the run directory."""
    if OWN_FILE.fullmatch(name):
        return checkpoint / name
    if FROZEN_FILE.fullmatch(name):
        # Either `checkpoints`, or the path to this one checkpoint, may be a link.
        beside = checkpoint.parent.parent / name
        return beside if beside.is_file() else checkpoint.resolve().parent.parent / name
    raise Damaged(f"{checkpoint / NAME} lists the unknown file {name!r}")
