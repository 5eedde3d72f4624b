"""`treadle check`'s side in the script: a short launch in a scratch directory, which ends it."""

import itertools
import json
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.core.inventory import Inventory
from treadle.engine.callback import BuiltinCallback

VARIABLE = "TREADLE_CHECK"

_runs_made = itertools.count()


@dataclass(frozen=True)
class DryRunOptions:
    """What `treadle check` asks of one launch. It is passed as JSON, in `VARIABLE`."""

    runs: str
    """Where the script's runs go, in place of their own directories."""
    notes: str
    """Where the launch writes what it saw."""
    last_step: int
    save_at: int | None = None
    kill_at: int | None = None

    @classmethod
    def from_environment(cls) -> "DryRunOptions | None":
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(text)) if text else None

    def new_directory(self) -> Path:
        return Path(self.runs, str(next(_runs_made)))


class DryRun(BuiltinCallback):
    def __init__(
        self, options: DryRunOptions, inventory: Inventory, flush: Callable[[], None]
    ) -> None:
        self._options, self._inventory, self._flush = options, inventory, flush
        self._seen: dict[int, dict[str, str]] = {}

    def on_before_step(self, run: Any) -> None:
        options, step = self._options, run.step
        self._flush()  # Or else the clock would decide whether `Rollback` acts before the end.
        if step >= options.last_step:
            self._end(run)
        if run.is_main and (not self._seen or step >= (options.save_at or options.last_step)):
            self._seen[step] = self._inventory.loose_variables()
        if step == options.save_at:
            run.checkpoint()
        # A launcher may start the script again by itself, and that launch must go on.
        if step == options.kill_at and not run.resumed:
            self._write_notes(run, "killed")
            # On Windows, SIGTERM sent this way cannot be caught either.
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    def on_last_workload(self, run: Any) -> None:
        if run.step:
            self._end(run)

    def _end(self, run: Any) -> None:
        """Save and leave, past every `finally` of the script: those may write to real places."""
        run.checkpoint()
        self._write_notes(run, "ended")
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    def _write_notes(self, run: Any, how: str) -> None:
        if run.is_main:
            notes = {"directory": str(run.directory), "step": run.step, "seen": self._seen}
            Path(self._options.notes, f"{how}.json").write_text(json.dumps(notes))
        # No process may leave before the notes are written, or its launcher would end the rest.
        run.group.gather(None)
