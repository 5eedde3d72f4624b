"""A stretch of work: the lock, the signals and the sinks around it, and the status after it."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from treadle import stopping
from treadle.errors import torn, warn
from treadle.events import Events
from treadle.ledger import Ledger
from treadle.redoing import Redoing
from treadle.saving import Saver
from treadle.sinks.sink import Sinks, Stretch
from treadle.stopping import Requests
from treadle.storage import manifest

# These come after the last checkpoint of a launch, so the status keeps their counts.
_COUNTED_IN_STATUS = ("start", "end")


@dataclass
class Stint:
    """Entered by every piece of work. Only the outermost entry does anything."""

    saver: Saver
    ledger: Ledger
    events: Events
    requests: Requests
    sinks: Sinks
    outcome: str = "idle"
    """What `run.json` will say once the work has ended well."""
    active: bool = False
    redoing: Redoing = field(default_factory=lambda: Redoing((), print))
    _stretch: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def working(self, last_step: int | None = None) -> Iterator[None]:
        self.check_whole()
        if self.active:
            yield
            return
        try:
            with ExitStack() as stack:
                self._enter(stack, last_step)
                try:
                    yield
                    self.saver.wait()
                except BaseException:
                    self._fail()
                    raise
                self._report("paused" if self.requests.leaving else self.outcome)
            number = self.requests.signal_here
        finally:
            self.active = False
            self.requests.withdraw()
        if number is not None:
            stopping.leave(number)

    def check_whole(self) -> None:
        if self.requests.forced:
            raise torn("a second Ctrl-C broke into its work")
        if self.ledger.lost_rows:
            raise torn("a metric raised an error and its rows are missing")

    def _enter(self, stack: ExitStack, last_step: int | None) -> None:
        directory, group = self.saver.directory, self.saver.group
        if directory is not None:
            group.from_main(lambda: stack.enter_context(directory.locked()))
        self.active = True
        stack.enter_context(self.requests.catching_signals())
        stack.enter_context(self.saver.learner.working())
        step = self.saver.progress.step
        self._stretch = {"last_step": last_step, "started": {"step": step, "time": time.time()}}
        self._report("running")
        self.sinks.tell("start", Stretch(step, last_step, directory.path if directory else None))
        stack.callback(self.sinks.tell, "end")

    def _fail(self) -> None:
        """Keep what can be kept, with no help from other processes, which may be gone."""
        try:
            if not self.requests.forced:
                if self.saver.group.size == 1:
                    with contextlib.suppress(Exception):
                        self.ledger.publish()
                self.saver.background.wait()
        except Exception as error:
            warn(str(error))
        finally:
            self.saver.background.abandon()
            self.saver.description.feed.close()
            with contextlib.suppress(OSError):
                self._report("failed")

    def status(self, state: str) -> dict[str, Any]:
        progress, directory = self.saver.progress, self.saver.directory
        best = self.saver.memory.standing
        found = best is not None and best.value is not None and math.isfinite(best.value)
        return {
            "treadle": version(),
            "format": manifest.FORMAT,
            "status": state,
            "step": progress.step,
            "epoch": progress.epoch,
            "restarts": progress.restarts,
            **self._stretch,
            "best": {k: getattr(best, k) for k in ("name", "step", "value")} if found else None,
            "saved": directory is not None and bool(directory.steps()),
            "events": {name: self.events.counts[name] for name in _COUNTED_IN_STATUS},
            "settings": self.saver.description.summary(progress.position),
        }

    def take_up_status(self) -> None:
        """Go on from what the last launch left in `run.json`."""
        directory = self.saver.directory
        assert directory is not None
        status = self.saver.group.from_main(directory.status)
        for name, count in status.get("events", {}).items():
            self.events.counts[name] = max(self.events.counts[name], count)
        if status.get("status") == "finished":
            self.outcome = "finished"
        self.ledger.add_time("restarts", self.saver.progress.restarts)

    def watch_redoing(self) -> None:
        """Compare the steps to come with those that were cut from the history."""
        if self.saver.directory is not None and self.saver.directory.history.dropped:
            history = self.saver.directory.history
            self.redoing, history.dropped = Redoing(history.dropped, self.sinks.note), []
            self.sinks.add(self.redoing)

    def _report(self, state: str) -> None:
        if self.saver.directory is not None and self.saver.group.rank == 0:
            self.saver.directory.write_status(self.status(state))


@functools.cache
def version() -> str:
    import importlib.metadata  # Slow to import, and commands that only read never need it.

    try:
        return importlib.metadata.version("treadle")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
