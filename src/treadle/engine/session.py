"""A stretch of work: the lock, the signals and the sinks around it, and the status after it."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from treadle.callbacks.resume_check import Redoing
from treadle.core import signals
from treadle.core.distributed import Group
from treadle.core.signals import Requests
from treadle.data.source import DataIterator
from treadle.engine.checkpointer import Saver
from treadle.engine.recorder import Ledger
from treadle.engine.reporting import Reporter
from treadle.engine.state import Progress
from treadle.engine.workloads import Checkpoint
from treadle.errors import inconsistent_state, warn
from treadle.errors.redaction import redact_error
from treadle.learners.protocol import Learner
from treadle.sinks.sink import Sinks, Stretch
from treadle.storage.fs import drivers
from treadle.storage.rundir.backend import DirectoryLost
from treadle.storage.rundir.directory import RunDirectory


@dataclass
class Stint:
    """Entered by every piece of work. Only the outermost entry does anything."""

    directory: RunDirectory | None
    group: Group
    learner: Learner
    feed: DataIterator
    progress: Progress
    saver: Saver
    reporter: Reporter
    ledger: Ledger
    requests: Requests
    sinks: Sinks
    active: bool = False
    redoing: Redoing = field(default_factory=lambda: Redoing((), print))
    when_cut_off: Callable[[drivers.Unreachable], None] = lambda error: None
    when_signalled: Callable[[], None] = lambda: None
    _cut_off: bool = False
    """Whether the store was out, so that the lock is not held."""

    @contextmanager
    def working(
        self, last_step: int | None = None, save: Checkpoint | None = None
    ) -> Iterator[None]:
        """A lone `save` goes ahead without the run's directory, where that can keep the state."""
        self.check_whole()
        if self.active:
            yield
            return
        try:
            with ExitStack() as stack, self._minding_the_store():
                self._enter(stack, last_step, save)
                try:
                    yield
                    self.saver.writer.wait()
                except BaseException as error:
                    redact_error(error)
                    self._fail()
                    raise
                if self.requests.leaving:
                    # A validation or a save that follows must not make the run look finished.
                    self.reporter.outcome = "paused"
                if not self._cut_off:
                    self.reporter.report(self.reporter.outcome)
            self.active = False
            if (number := self.requests.signal_here) is not None:
                self.when_signalled()
        finally:
            self.active = False
            self.requests.withdraw()
        if number is not None:
            signals.leave(number)

    @contextmanager
    def _minding_the_store(self) -> Iterator[None]:
        try:
            yield
        except drivers.Unreachable as error:
            self.when_cut_off(error)
            raise

    def check_whole(self) -> None:
        if self.requests.forced:
            raise inconsistent_state("a second Ctrl-C broke into its work")
        if self.ledger.lost_rows:
            raise inconsistent_state("a metric raised an error and its rows are missing")

    def _enter(self, stack: ExitStack, last_step: int | None, save: Checkpoint | None) -> None:
        directory, self._cut_off = self.directory, False
        elsewhere = save is not None and save.path is not None

        def lock(directory: RunDirectory) -> None:
            try:
                with drivers.retrying_through(None if elsewhere else self.saver.writer.outage):
                    stack.enter_context(directory.locked())
            except drivers.Unreachable:
                if save is None:
                    raise
                self._cut_off = True
                return
            except DirectoryLost:
                if not elsewhere:
                    raise
                directory.lost = True
            if cut := directory.begin():
                self.redoing = Redoing(cut, self.sinks.note)
                self.sinks.add(self.redoing)

        path = directory.path if directory else None
        self.saver.writer.outage = drivers.Outage(
            path, lambda: self.requests.signal_here is not None, warns=self.group.rank == 0
        )
        stack.enter_context(drivers.retrying_through(self.saver.writer.outage))
        stack.enter_context(self.saver.contents.script.inventory.generators.activated())
        # Before the lock, for which a run with unsaved steps may have to wait long.
        stack.enter_context(self.requests.catching_signals())
        stack.enter_context(self.learner.working())
        if directory is not None:
            self.group.from_main(lambda: lock(directory))
        self.active = True
        if not self._cut_off:
            self.reporter.begin(last_step)
        if directory is not None and directory.lost:
            path = None
        self.sinks.start(Stretch(self.progress.step, last_step, path))
        stack.callback(self.sinks.end)

    def _fail(self) -> None:
        """Keep what can be kept, with no help from other processes, which may be gone."""
        try:
            if not self.requests.forced:
                if self.group.size == 1:
                    with contextlib.suppress(Exception):
                        self.ledger.publish()
                self.saver.writer.wait_alone()
        except Exception as error:
            warn("save-failed", str(error))
        finally:
            self.saver.writer.abandon()
            self.feed.close()
            # The store may be what failed, and has then been waited for already.
            with contextlib.suppress(OSError), drivers.single_attempt():
                self.reporter.report("failed")
