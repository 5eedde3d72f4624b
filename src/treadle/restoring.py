"""Where a run starts: its own directory, what `start_from` names, or nothing."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from treadle import starting
from treadle.addresses import Place, as_place
from treadle.contents import Contents
from treadle.data.source import Position
from treadle.description import changes
from treadle.errors import UsageError
from treadle.group import Group
from treadle.ledger import AFTER_CHECKPOINT
from treadle.starting import Weights
from treadle.storage import places, untrusted
from treadle.storage.checkpoint import StoredCheckpoint
from treadle.storage.directory import Rejected, RunDirectory
from treadle.storage.history import History


@dataclass(frozen=True)
class Restorer:
    """Loads the contents that a `Saver` saves."""

    directory: RunDirectory | None
    contents: Contents
    group: Group
    note: Callable[[str], None]

    def restore(self, start_from: Any) -> bool:
        """Restore, and say whether it was from the run's own directory."""
        if not isinstance(start_from, Weights | None):
            start_from = as_place("start_from", start_from)
        if (directory := self.directory) is None:
            self._start(start_from)
            return False
        rejected: Rejected = []

        def open_directory() -> StoredCheckpoint | None:
            stack.enter_context(directory.locked())
            found, rejected[:] = directory.open()
            return found

        def go_back() -> None:
            if stored is None and places.exists(directory.history.path):
                self.note(f"{directory.path} has no checkpoint, so the run starts again.")
            directory.go_back_to(stored, rejected)
            if stored is not None:
                _keep_rows_of_the_save(directory.history, stored)

        with ExitStack() as stack:
            if (stored := starting.shared(open_directory, self.group)) is None:
                self._start(start_from)
            else:
                self._resume(stored, directory.path)
            # Only once every process has loaded is it certain that the run will go on, so only
            # then may what is stored change.
            self.group.gather(None)
            self.group.from_main(go_back)
        return stored is not None

    def _resume(self, stored: StoredCheckpoint, path: Place) -> None:
        description, settings = self.contents.description, stored.read("settings")
        with untrusted.understood(stored.path):
            position = Position(**stored.read("progress")["position"])
        now = description.settings(position)
        with untrusted.understood(stored.path):
            differences = "; ".join(filter(None, (changes(settings[k], now[k]) for k in now)))
        if differences:
            raise UsageError(
                f"The run in {path} cannot resume with other settings: {differences}. "
                f"Put them back, or use a new directory. To carry on from this run there, add "
                f"start_from={str(path)!r}, or treadle.weights(...) for its weights."
            )
        self.contents.load(stored)
        self.note(f"Resumed {path} at step {self.contents.progress.step:,}.")
        with self.contents.learner.working():
            old, new = stored.read("environment"), description.environment()
        with untrusted.understood(stored.path):
            differences = changes(old, new)
        if differences:
            self.note(f"The bits may differ from an unbroken run's: {differences}.")

    def _start(self, start_from: Weights | Place | None) -> None:
        learner = self.contents.learner
        if isinstance(start_from, Weights):
            learner.load_weights(starting.read_weights(start_from.path, learner, self.group))
            self.note(f"Starting from the weights of {start_from.path}.")
        elif start_from is not None:
            self.contents.carry_on(stored := starting.find(start_from, self.group))
            self.note(f"Carrying on from {stored.path} at step {self.contents.progress.step:,}.")


def _keep_rows_of_the_save(history: History, stored: StoredCheckpoint) -> None:
    """What handlers logged right after the save was cut, and no handler will log it again."""
    save = (stored.read("step"), stored.read("events")["counts"].get("checkpoint", 0))
    if rows := [row for row in history.dropped if (row["step"], row.get(AFTER_CHECKPOINT)) == save]:
        history.append(rows)
