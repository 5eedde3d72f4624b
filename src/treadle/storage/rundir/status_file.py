"""`run.json`. It only informs, so one that cannot be understood counts as empty."""

import json
from typing import Any

from treadle.storage.checkpoint import migrations
from treadle.storage.fs import file_io, untrusted
from treadle.storage.fs.locations import Location

NAME = "run.json"
MOST_BYTES = 16 << 20


def read(run: Location) -> dict[str, Any]:
    if (file_io.size(run / NAME) or 0) > MOST_BYTES:
        return {}
    content = file_io.read(run / NAME)
    try:
        status = untrusted.loads(content or b"")
    except ValueError:
        return {}
    if not isinstance(status, dict) or "treadle" not in status:
        return {}
    migrations.refuse_newer(status.get("format"), run)
    return status


def to_bytes(status: dict[str, Any]) -> bytes:
    return (json.dumps(status, indent=1) + "\n").encode()


def as_count(value: object) -> int:
    """The file has no checksum, so a value that is no count stands for 0."""
    return value if type(value) is int and 0 <= value < 1 << 62 else 0
