"""Older formats. No other module tests a version, or knows an older layout.

A migration is a pure function from a manifest's fields, as JSON has them, to those of the next
version. It runs in memory whenever the manifest is read, so no stored file is ever rewritten.
"""

import math
from collections.abc import Callable
from typing import Any

from treadle.errors import StorageError
from treadle.storage.checkpoint.manifest import FORMAT
from treadle.storage.checkpoint.schema import SchemaError

Fields = dict[str, Any]

# Arguments that move a weight, which version 1 let change. `Alternate` puts "name." before them.
_NOW_SETTINGS = ("clip_norm", "precision")


def refuse_newer(version: object, where: object) -> None:
    """A newer format is no damage, so its error must make nothing fall back or be set aside."""
    if isinstance(version, int) and version > FORMAT:
        raise StorageError(
            f"{where} has format version {version}, and this Treadle reads up to {FORMAT}. "
            "Upgrade Treadle."
        )


def migrated(fields: Fields) -> Fields:
    """The fields in the newest format. Raises `SchemaError` unless they are of their own."""
    while type(version := fields.get("format")) is int and version in _MIGRATIONS:
        try:
            fields = {**_MIGRATIONS[version](fields), "format": version + 1}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise SchemaError(f"it is not of format version {version} ({error!r})") from None
    return fields


def _from_1(fields: Fields) -> Fields:
    settings, environment, events = fields["settings"], fields["environment"], fields["events"]
    moved = {k: v for k, v in environment.items() if k.rpartition(".")[2] in _NOW_SETTINGS}
    held = _held_buffers(fields["learner"], settings["learner"], "")
    standing = fields["fit"]["standing"]
    best = [] if standing is None or standing["step"] is None else [standing["step"]]
    return {
        **fields,
        "history_rows": None,
        "not_finite": None,
        "fit": {
            **fields["fit"],
            "standing": standing and {**standing, "runners_up": []},
            "earlier": [],
        },
        "settings": {**settings, "learner": {**settings["learner"], **moved}},
        "environment": {k: v for k, v in environment.items() if k not in moved},
        # With no names, the calls that were made are counted along the script's own handlers.
        "events": {"counts": events["counts"], "pending": [[*e, None] for e in events["owed"]]},
        "progress": _with_new_cursor(fields["progress"], settings["data"]),
        "launch": {},
        "inventory": {"held": held} if held else {},
        # Nothing says how many the run was told to keep, so it loses none that it has.
        "keep": {
            "last": 3,
            "best": 1,
            "every": None,
            "through": fields["step"],
            "shared_through": None,
            "best_steps": best,
            "unasked_steps": [],
        },
    }


def _with_new_cursor(progress: Fields, data: Fields) -> Fields:
    """A stream's shards took turns. Each goes on from its place, in the blocks that it had."""
    position = progress["position"]
    if (cursor := position["cursor"]) is None:
        return progress
    sizes = data["batch_size"] if isinstance(data["batch_size"], list) else [data["batch_size"]]
    size = sizes[min(position["epoch"], len(sizes) - 1)] or 1
    turn = min(data["micro_batch_size"] or size, size)
    block = [data["shuffle_buffer"] or math.gcd(size, turn), bool(data["shuffle_buffer"])]

    def mark(old: Fields) -> Fields | None:
        if old["ended"]:
            return {"used": old["used"], "ended": True}
        state = {} if old["state"] is None else {"start": old["start"], "state": old["state"]}
        return {"used": old["used"], "block": block, **state} if old["used"] else None

    shards = [mark(each) for each in cursor["shards"]]
    return {**progress, "position": {**position, "cursor": {"step": 0, "shards": shards}}}


def _held_buffers(learner: Any, settings: Fields, prefix: str) -> Fields:
    """PyTorch's buffers outside the state dict, as the inventory holds them."""
    held: Fields = {}
    for name, _ in settings.get(f"{prefix}learners", ()):
        held |= _held_buffers(learner[name], settings, f"{prefix}{name}.")
    if settings.get(f"{prefix}learner") == "torch":
        for name, value in learner["model"]["buffers"].items():
            path, _, key = f"{prefix}model.{name}".rpartition(".")
            slot = {"value": value, "in_place": True, "devices": [], "buffer": True}
            held.setdefault(path, {})[key] = slot
    return held


_MIGRATIONS: dict[int, Callable[[Fields], Fields]] = {1: _from_1}
