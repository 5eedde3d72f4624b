"""A run's id in a tracker, which its directory keeps in `mlflow.json` or `wandb.json`."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.storage.fs import file_io, files, untrusted
from treadle.storage.fs.locations import Location
from treadle.storage.rundir.history import as_json


def kept(directory: Location, tracker: str, first_row: Mapping[str, Any]) -> tuple[str, bool]:
    """The id, and whether the directory had it already.

    A run that ends before its first checkpoint starts again from nothing, perhaps with other code.
    It is the same run only if it begins with the same row. A moved run stays the same, and a copy
    becomes another, since both could go on and mix their curves.
    """
    path = directory / f"{tracker}.json"
    record = _read(path)
    is_old = record.get("first_row") == _digest(first_row) and not _is_copy(path, record)
    identity = str(record["id"]) if is_old else uuid.uuid4().hex
    if not is_old or record.get("directory") != str(directory):
        write(directory, tracker, identity, first_row)
    return identity, is_old


def write(directory: Location, tracker: str, identity: str, first_row: Mapping[str, Any]) -> None:
    path = directory / f"{tracker}.json"
    if isinstance(path, Path):
        files.refuse_other_kind(path, "a tracker's id", lambda start: b'"first_row"' in start)
    record = {"id": identity, "first_row": _digest(first_row), "directory": str(directory)}
    file_io.write(path, f"{json.dumps(record)}\n".encode())


def _is_copy(path: Location, record: dict[str, Any]) -> bool:
    """Whether the folder that the record was written in is another, and still holds the id."""
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        home = Path(record["directory"])
        is_here = isinstance(path, Path) and os.path.samefile(home, path.parent)
        if home.is_absolute() and not is_here:
            return bool(_read(home / path.name)["id"] == record["id"])
    return False


def _read(path: Location) -> dict[str, Any]:
    try:
        record = untrusted.loads(file_io.read(path) or b"")
    except ValueError:
        return {}
    return record if isinstance(record, dict) and "id" in record else {}


def _digest(row: Mapping[str, Any]) -> str:
    untimed = {name: value for name, value in row.items() if not name.startswith("time/")}
    return hashlib.sha256(as_json(untimed).encode()).hexdigest()
