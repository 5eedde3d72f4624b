"""What `start_from` names: another run, one checkpoint, or a set of weights."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.storage.fs.locations import Location, as_location
from treadle.storage.rundir.discovery import identity_of


@dataclass(frozen=True)
class Weights:
    """What `weights` returns."""

    path: Location


def weights(path: str | os.PathLike[str]) -> Weights:
    """For `Run(start_from=)`: take only the weights, and start at step 0.

    `path` is a checkpoint, a run directory (its newest checkpoint) or a safetensors file, on a
    disk or at an fsspec address.
    """
    return Weights(as_location("The path of the weights", path))


StartFrom = Weights | Location | None


def origin(start_from: Weights | Location) -> dict[str, Any]:
    """What a run records of its `start_from`. An address may hold a secret, so it is hashed."""
    path = start_from.path if isinstance(start_from, Weights) else start_from
    name = f"the weights of {path.name}" if isinstance(start_from, Weights) else path.name
    return {"name": name, "place": _hashed(start_from), "identity": _identity(start_from)}


def other_origin(launch: Mapping[str, Any], start_from: StartFrom) -> dict[str, Any] | None:
    """The `origin`, if it is surely not the one in a stored launch, wherever that has moved."""
    old = launch.get("start_from", {})
    if start_from is None or "id" not in launch or old.get("place") == _hashed(start_from):
        return None
    new = origin(start_from)
    itself = new["identity"] is not None and new["identity"].endswith(launch["id"])
    unknown = new["identity"] is None or (old and old["identity"] is None)
    return None if itself or unknown or new["identity"] == old.get("identity") else new


def _hashed(start_from: Weights | Location) -> str:
    path, kind = (start_from.path, "w") if isinstance(start_from, Weights) else (start_from, "")
    return kind + hashlib.sha256(ascii(str(path)).encode()).hexdigest()[:16]


def _identity(start_from: Weights | Location) -> str | None:
    if isinstance(start_from, Weights):
        return identity_of(start_from.path, "w")
    return identity_of(start_from)
