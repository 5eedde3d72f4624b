"""What a cross-validation keeps in its directory."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import StorageError, UsageError, counted, warn
from treadle.experiments import packing
from treadle.experiments.folds import Split, describe
from treadle.metrics.values import Values
from treadle.storage import files

PLAN = "folds.json"
RESULT = "fold-result.npz"
_LOCK = ".folds.lock"


class Logbook:
    """The splits that a directory was made for, and each finished fold's result."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def fold_directory(self, index: int) -> Path:
        return self.path / f"fold-{index:02d}"

    @contextmanager
    def claimed(self, splits: Sequence[Split], seed: int) -> Iterator[None]:
        """Hold the directory, which must be new or made for these splits."""
        with files.explained(f"use {self.path}"):
            release = files.take_lock(
                self.path / _LOCK,
                f"Another cross-validation is working in {self.path}. Wait for it to end, or use "
                "another directory.",
            )
        try:
            with files.explained(f"use {self.path}"):
                self._agree({"format": 1, "seed": seed, "splits": [*map(describe, splits)]})
            yield
        finally:
            release()

    def _agree(self, plan: dict[str, Any]) -> None:
        path = self.path / PLAN
        if not path.exists():
            if self.fold_directory(0).joinpath(RESULT).exists():
                raise StorageError(
                    f"{path} is missing, so nothing tells which splits the results beside it are "
                    "for. Put it back, or use another directory."
                )
            _write(path, json.dumps(plan, indent=1).encode())
            return
        try:
            difference = _difference(json.loads(path.read_bytes()), plan)
        except (ValueError, LookupError, TypeError) as error:
            raise StorageError(
                f"{path} is damaged: {error!r}. Put a copy back, or use another directory."
            ) from error
        if difference:
            raise UsageError(f"{self.path} holds a cross-validation with {difference}")

    def results(self, count: int) -> dict[int, Values]:
        """The result of each fold that has finished."""
        return {i: found for i in range(count) if (found := self._result(i)) is not None}

    def _result(self, index: int) -> Values | None:
        path = self.fold_directory(index) / RESULT
        with files.explained(f"read {path}"):
            try:
                return packing.unpack(path.read_bytes())
            except FileNotFoundError:
                return None
            except ValueError as error:
                warn(f"{path} is damaged ({error}), so fold {index} runs again.")
                return None

    def keep(self, index: int, packed: bytes) -> Values:
        """Store a result. It is returned as a later launch would read it."""
        with files.explained(f"store the result of fold {index}"):
            _write(self.fold_directory(index) / RESULT, packed)
        return packing.unpack(packed)


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    if old["seed"] != new["seed"]:
        return f"seed={old['seed']}, not {new['seed']}. Pass that seed, or use another directory."
    if old["splits"] == new["splits"]:
        return None
    before, now = old["splits"], new["splits"]
    if len(before) != len(now):
        how = f"it has {counted(len(before), 'fold')}, not {len(now)}"
    else:
        index = next(index for index in range(len(now)) if before[index] != now[index])
        how = f"fold {index} has other samples, or another order"
    return (
        f"other splits: {how}. Use another directory, or pass the same splits. A splitter that "
        "shuffles needs a fixed random_state."
    )


def _write(path: Path, content: bytes) -> None:
    # Only the lock's holder writes, so one name serves, and a kill's leftover is written over.
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial.write_bytes(content)
    files.sync(partial)
    os.replace(partial, path)
    files.sync(path.parent)
