"""Checking that a resumed run does its lost steps again with the same result."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from treadle.engine.callback import BuiltinCallback
from treadle.errors import counted
from treadle.storage.rundir.history import as_json


class ResumeCheck(BuiltinCallback):
    """Compares new step rows with those that were cut from the history, and says so in one line.

    Validations and diagnostics are left out, as one may change how often they are made.
    """

    def __init__(self, take_dropped_rows: Callable[[], Iterable[Mapping[str, Any]]]) -> None:
        self._take_dropped_rows = take_dropped_rows
        self._expected: dict[int, Mapping[str, Any]] = {}
        self._matched = 0

    def on_start(self, run: Any) -> None:
        dropped = self._take_dropped_rows()
        self._expected |= {row["step"]: row for row in dropped if "train/samples" in row}

    def on_rows(self, run: Any, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows if self._expected else ():
            if "train/samples" in row and (old := self._expected.pop(row["step"], None)):
                self._compare(run, old, row)

    def _compare(self, run: Any, old: Mapping[str, Any], row: Mapping[str, Any]) -> None:
        shared = [name for name in row if name.startswith("train/") and name in old]
        # As text, so that NaN equals NaN.
        if differing := [n for n in shared if as_json({n: old[n]}) != as_json({n: row[n]})]:
            name, self._expected, self._matched = differing[0], {}, 0
            run.note(
                f"The redone steps differ from the last launch's, first at step {row['step']:,}: "
                f"{name} was {old[name]!r} and is now {row[name]!r}. If nothing was changed on "
                "purpose, `treadle check` looks for the cause."
            )
            return
        self._matched += 1
        if not self._expected:
            self.on_last_workload(run)

    def on_last_workload(self, run: Any) -> None:
        """Report now, even if the run has ended before it redid them all."""
        matched, self._matched, self._expected = self._matched, 0, {}
        if matched:
            run.note(f"The {counted(matched, 'redone step')} matched the last launch's exactly.")
