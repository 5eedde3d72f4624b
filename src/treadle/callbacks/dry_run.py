"""A short launch in a scratch directory, which ends the script when it is done."""

import itertools
import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.core import frameworks
from treadle.core.inventory import Inventory

VARIABLE = "TREADLE_CHECK"

_runs_made = itertools.count()


@dataclass(frozen=True)
class Orders:
    """What `treadle check` asks of one launch. It is passed as JSON, in `VARIABLE`."""

    runs: str
    """Where the script's runs go, in place of their own directories."""
    notes: str
    """Where the launch writes what it saw."""
    last_step: int
    save_at: int | None = None
    kill_at: int | None = None


class Rehearsal:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._seen: dict[int, dict[str, str]] = {}
        self.directory = Path(orders.runs, str(next(_runs_made)))

    @classmethod
    def ordered(cls) -> "Rehearsal | None":
        """The rehearsal for a new run, if the script was started by `treadle check`."""
        text = os.environ.get(VARIABLE)
        return cls(Orders(**json.loads(text))) if text else None

    def before_step(self, run: Any, inventory: Inventory) -> None:
        orders, step = self._orders, run.step
        if step >= orders.last_step:
            self.end(run)
        if run.is_main and (not self._seen or step >= (orders.save_at or orders.last_step)):
            self._seen[step] = inventory.loose_variables()
        if step == orders.save_at:
            run.checkpoint()
        # A launcher may start the script again by itself, and that launch must go on.
        if step == orders.kill_at and not run.resumed:
            self._write_notes(run, "killed")
            os.kill(os.getpid(), signal.SIGKILL)

    def end(self, run: Any) -> None:
        """Save and leave, past every `finally` of the script: those may write to real places."""
        run.checkpoint()
        self._write_notes(run, "ended")
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    def _write_notes(self, run: Any, how: str) -> None:
        if run.is_main:
            notes = {"directory": str(self.directory), "step": run.step, "seen": self._seen}
            Path(self._orders.notes, f"{how}.json").write_text(json.dumps(notes))
        # No process may leave before the notes are written, or its launcher would end the rest.
        frameworks.group().gather(None)
