"""What a cross-validation keeps in its directory."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from treadle.core.settings import Allowed, Change, listed, names_to_allow
from treadle.crossval.description import FunctionDescription, differences
from treadle.crossval.results import unpack
from treadle.errors import StorageError, UsageError, counted, warn
from treadle.metrics.values import MetricValues
from treadle.storage.fs import drivers, file_io, files, untrusted
from treadle.storage.fs.locations import Location

PLAN = "folds.json"
RESULT = "fold-result.npz"
_FORMAT = 1


class FoldStore:
    """The splits and the function that a directory was made for, and the folds' results."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self._plan: dict[str, Any] = {}

    def fold_directory(self, index: int) -> Location:
        return self.path / f"fold-{index:02d}"

    @contextmanager
    def claimed(self, splits: list[dict[str, Any]], seed: int) -> Iterator[None]:
        """Hold the directory, which must be new or made for these splits."""
        busy = (
            f"Another cross-validation is working in {self.path}. Wait for it to end, or use "
            "another directory."
        )
        with file_io.locked(self.path, busy):
            with files.explained(f"use {self.path}"):
                self._agree({"format": _FORMAT, "seed": seed, "splits": splits})
            with drivers.retrying_through(drivers.Outage(self.path)):
                yield

    def _agree(self, plan: dict[str, Any]) -> None:
        path = self.path / PLAN
        if (stored := file_io.read(path)) is None:
            if self.results(len(plan["splits"])):
                raise StorageError(
                    f"{path} is missing, so nothing tells which splits the results beside it are "
                    "for. Put it back, or use another directory."
                )
            self._write(plan)
            return
        with self._refusing_damage():
            self._plan = untrusted.loads(stored)
            difference = _difference(self._plan, plan)
        if difference:
            raise UsageError(f"{self.path} holds a cross-validation with {difference}")

    def agree_on(self, function: FunctionDescription, stored: list[int], allowed: Allowed) -> None:
        """Record the function. Refuse it if the `stored` folds are those of another."""
        with self._refusing_damage():
            changes = differences(self._plan.get("function", {}), function) if stored else {}
            earlier = list(self._plan.get("changes", []))
        if refused := [
            Change(name, "", f"{name} was {was} and is now {now}")
            for name, (was, now) in changes.items()
            if not allowed(name)
        ]:
            raise UsageError(
                f"{self.path} holds {counted(len(stored), 'finished fold')} of another experiment: "
                f"{listed(refused)}. Put that back, or use another directory. To keep those folds "
                f"all the same, pass cross_validate(..., allow_changes={names_to_allow(refused)})."
            )
        news = [
            {"name": name, "was": was, "now": now, "kept_folds": stored}
            for name, (was, now) in changes.items()
        ]
        if news or not stored or "function" not in self._plan:
            self._write(self._plan | {"changes": earlier + news, "function": function})

    def _write(self, plan: dict[str, Any]) -> None:
        file_io.write(self.path / PLAN, json.dumps(plan, indent=1).encode())
        self._plan = plan

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise StorageError(
                f"{self.path / PLAN} is damaged: {error!r}. Put a copy back, or use another "
                "directory."
            ) from error

    def results(self, count: int) -> dict[int, MetricValues]:
        """The result of each fold that has finished."""
        return {i: found for i in range(count) if (found := self._result(i)) is not None}

    def _result(self, index: int) -> MetricValues | None:
        path = self.fold_directory(index) / RESULT
        with files.explained(f"read {path}"):
            stored = file_io.read(path)
        try:
            return None if stored is None else unpack(stored)
        except ValueError as error:
            warn("fold-damaged", f"{path} is damaged ({error}), so fold {index} runs again.")
            return None

    def keep(self, index: int, packed: bytes) -> MetricValues:
        """Store a result. It is returned as a later launch would read it."""
        file_io.write(self.fold_directory(index) / RESULT, packed)
        return unpack(packed)


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    if old["format"] != new["format"]:
        return f"format {old['format']!r}, from a newer Treadle. Upgrade, or use another directory."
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
