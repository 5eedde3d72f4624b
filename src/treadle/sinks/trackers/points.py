"""Rows as the points of curves, which is what a tracker draws."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.storage.fs.locations import Location
from treadle.storage.rundir import history

_STEP = re.compile(rb'\{"step": (\d+)')


@dataclass(frozen=True, slots=True)
class Points:
    """A row's numbers. `place` counts the rows of the same step that came before it."""

    step: int
    place: int
    values: dict[str, float]


class Curves:
    """Lets each metric have one point per step: the first."""

    def __init__(self) -> None:
        self._step = -1
        self._rows = 0
        self._names: set[str] = set()

    def add(self, row: Mapping[str, Any]) -> Points | None:
        """What is new in the next row, if anything is."""
        if row["step"] != self._step:
            self._step, self._rows, self._names = row["step"], 0, {"step"}
        # `float` also reads the strings that stand for NaN and infinity in JSON.
        values = {name: float(value) for name, value in row.items() if name not in self._names}
        if not values:
            return None
        self._names.update(values)
        self._rows += 1
        return Points(self._step, self._rows - 1, values)


def history_length(directory: Location | None) -> int:
    """How many bytes of history there are."""
    return 0 if directory is None else history.size(directory)


def earlier_rows(
    directory: Location | None, length: int, since: int = 0
) -> Iterator[dict[str, Any]]:
    """The rows in the history's first `length` bytes, from step `since`, one at a time."""
    if directory is None or not length:
        return
    with history.on_disk(directory) as path, path.open("rb") as file:
        for line in file:
            length -= len(line)
            if length < 0 or not line.endswith(b"\n"):
                return
            # Parsing every row of a long run would make a resume slow.
            head = _STEP.match(line)
            if line.strip() and not (head and int(head[1]) < since):
                row = json.loads(line)
                if row["step"] >= since:
                    yield row
