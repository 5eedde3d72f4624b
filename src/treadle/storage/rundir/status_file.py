"""`run.json`. It only informs, so one that cannot be understood counts as empty."""

import json
from typing import Any

from treadle.storage.checkpoint import migrations
from treadle.storage.fs import places, untrusted
from treadle.storage.fs.addresses import Place

NAME = "run.json"
MOST_BYTES = 16 << 20


def read(run: Place) -> dict[str, Any]:
    if (places.size(run / NAME) or 0) > MOST_BYTES:
        return {}
    content = places.read(run / NAME)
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
