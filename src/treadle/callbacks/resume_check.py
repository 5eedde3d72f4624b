"""Checking that a resumed run does its lost steps again with the same result."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from treadle.errors import counted
from treadle.sinks.sink import Sink
from treadle.storage.rundir.history import as_json


class Redoing(Sink):
    """Compares new step rows with those that were cut from the history, and says so in one line.

    Validations and diagnostics are left out, as one may change how often they are made.
    """

    def __init__(self, cut: Iterable[Mapping[str, Any]], note: Callable[[str], None]) -> None:
        self._expected = {row["step"]: row for row in cut if "train/samples" in row}
        self._note = note
        self._matched = 0

    def write(self, row: Mapping[str, Any]) -> None:
        old = self._expected.pop(row["step"], None) if "train/samples" in row else None
        if old is None:
            return
        shared = [name for name in row if name.startswith("train/") and name in old]
        # As text, so that NaN equals NaN.
        differing = [n for n in shared if as_json({n: old[n]}) != as_json({n: row[n]})]
        if differing:
            name, self._expected, self._matched = differing[0], {}, 0
            self._note(
                f"The redone steps differ from the last launch's, first at step {row['step']:,}: "
                f"{name} was {old[name]!r} and is now {row[name]!r}. If nothing was changed on "
                "purpose, `treadle check` looks for the cause."
            )
            return
        self._matched += 1
        if not self._expected:
            self._say_matched()

    def finish(self) -> None:
        """Say so now, if the run has ended before it redid them all."""
        self._expected = {}
        self._say_matched()

    def _say_matched(self) -> None:
        if self._matched:
            matched, self._matched = self._matched, 0
            self._note(f"The {counted(matched, 'redone step')} matched the last launch's exactly.")
