"""What a launch says of itself in `run.json`, and what it takes from the last one's."""

import functools
import math
import time
from dataclasses import dataclass, field
from typing import Any

from treadle.core.distributed import Group
from treadle.engine.description import Description
from treadle.engine.events import Events
from treadle.engine.fit_memory import FitMemory
from treadle.engine.state import Progress
from treadle.storage.checkpoint import manifest
from treadle.storage.rundir.directory import RunDirectory
from treadle.storage.rundir.status_file import as_count

# These come after the last checkpoint of a launch, so the status keeps their counts.
_COUNTED = ("start", "end")


@dataclass
class Reporter:
    directory: RunDirectory | None
    progress: Progress
    memory: FitMemory
    description: Description
    events: Events
    group: Group
    outcome: str = "idle"
    """What `run.json` will say once the work has ended well."""
    _stretch: dict[str, Any] = field(default_factory=dict)

    def begin(self, last_step: int | None) -> None:
        started = {"step": self.progress.step, "time": time.time()}
        self._stretch = {"last_step": last_step, "started": started}
        self.report("running")

    def report(self, state: str) -> None:
        if self.directory is not None and self.group.rank == 0:
            self.directory.write_status(self.status(state, saved=bool(self.directory.steps())))

    def status(self, state: str, *, saved: bool) -> dict[str, Any]:
        progress, best = self.progress, self.memory.standing
        found = best is not None and best.value is not None and math.isfinite(best.value)
        return {
            "treadle": _version(),
            "format": manifest.FORMAT,
            "status": state,
            "step": progress.step,
            "epoch": progress.epoch,
            "restarts": progress.restarts,
            **self._stretch,
            "best": {k: getattr(best, k) for k in ("name", "step", "value")} if found else None,
            "saved": saved,
            "events": {name: self.events.counts[name] for name in _COUNTED},
            "settings": self.description.summary(progress.position),
        }

    def take_up(self) -> None:
        """Go on from the last launch's status. It has no checksum, so any value may be wrong."""
        assert self.directory is not None
        status = self.group.from_main(self.directory.status)
        counts = status["events"] if isinstance(status.get("events"), dict) else {}
        for name in _COUNTED:
            self.events.counts[name] = max(self.events.counts[name], as_count(counts.get(name)))
        # A launch that was killed before it could save is counted only here.
        self.progress.restarts = max(self.progress.restarts, as_count(status.get("restarts"))) + 1
        if status.get("status") == "finished":
            self.outcome = "finished"


@functools.cache
def _version() -> str:
    import importlib.metadata  # Slow to import, and commands that only read never need it.

    try:
        return importlib.metadata.version("treadle")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
