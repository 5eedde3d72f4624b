"""Saves that nobody asked for, so that an error or a kill costs little work."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from treadle.core.signals import PAUSE, SAVE
from treadle.engine.checkpointer import Saver
from treadle.engine.evaluation import Interrupted
from treadle.engine.loop import Loop
from treadle.engine.workloads import Checkpoint, Saved
from treadle.errors import UsageError
from treadle.storage.fs.drivers import Unreachable

_MOST_SECONDS_UNSAVED = 300


@dataclass
class Autosave:
    """`fit` saves on its own cadence, which its caller may have chosen or turned off."""

    loop: Loop
    saver: Saver
    checkpoint: Callable[[Checkpoint], Saved]
    fitting: bool = False
    turned_off: bool = False
    first_step: int = 0

    def attend(self) -> bool:
        """Before a step: save what is overdue, or leave a lost directory. Say if it did either."""
        saver, requests, group = self.saver, self.loop.requests, self.loop.group
        if saver.directory is None:
            return False
        now = time.monotonic()
        if saver.unsaved_since is None:
            saver.unsaved_since = now
        overdue = not self.fitting and now - saver.unsaved_since >= _MOST_SECONDS_UNSAVED
        due = (overdue or saver.writer.is_out_of_patience()) and not self.loop.progress.half_done
        if wanted := PAUSE if saver.directory.lost else SAVE if due else 0:
            requests.ask(wanted)
        # Others learn of a request only later, and all must take the same way from here.
        if wanted and group.size == 1:
            requests.agree()
        if not requests.save:
            return bool(wanted) and group.size == 1
        requests.agree()
        requests.withdraw(SAVE)
        if saver.unsaved():
            self._save(wait=False)
        if any(group.gather(saver.writer.is_out_of_patience())):
            saver.writer.wait()
        saver.unsaved_since = time.monotonic()
        return True

    def on_the_way_out(self, error: Exception) -> None:
        """For an error that has left the last step whole."""
        # After a refusal the script is corrected, and a checkpoint would hold it to what it was.
        if isinstance(error, UsageError | Interrupted):
            return
        step = self.loop.progress.step
        try:
            if self.can_save_alone() and not self.loop.script.inventory.data_reaches_tracked():
                path = self._save(wait=True).path
                error.add_note(f"The last whole step, {step:,}, is saved in {path}.")
        except Exception as failure:
            error.add_note(f"Step {step:,} could not be saved on the way out: {failure}")

    def when_cut_off(self, error: Unreachable) -> None:
        """Leave unsaved steps on the local disk, and then raise the error that says where."""
        outage = self.saver.writer.outage
        if outage.ends_waiting() and self.can_save_alone():
            outage.given_up, outage.cause = True, outage.cause or error
            self.saver.contents.gaps.end()
            try:
                self._save(wait=True)
            except Unreachable as left:
                raise left from None

    def can_save_alone(self) -> bool:
        """Other processes would not take part. To replace a step's checkpoint would gain little."""
        loop, saver = self.loop, self.saver
        if saver.directory is None or self.turned_off or loop.group.size > 1:
            return False
        whole = not (loop.progress.half_done or loop.events.is_firing())
        return whole and loop.progress.step not in (self.first_step, saver.last_step)

    def _save(self, *, wait: bool) -> Saved:
        """Outside `fit`, it must neither push out the script's saves nor shift its `Train`s."""
        progress = self.loop.progress
        self.saver.unasked, progress.cut_short = not self.fitting, self.loop.under_way
        try:
            return self.checkpoint(Checkpoint(wait=wait))
        finally:
            self.saver.unasked, progress.cut_short = False, None
