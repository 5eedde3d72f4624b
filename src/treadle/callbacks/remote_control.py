"""Doing what `treadle send` asks, between two steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from treadle.core.distributed import Group
from treadle.core.signals import MAIL, PAUSE, STOP, Requests
from treadle.engine.state import Progress
from treadle.engine.workloads import Checkpoint, Glance, Saved, Validate, Validated
from treadle.metrics.values import scalars
from treadle.storage.rundir.directory import RunDirectory
from treadle.storage.rundir.history import as_json
from treadle.storage.rundir.mailbox import ControlRequest


@dataclass
class Steering:
    """The main process reads the mailbox, and all processes act at the same step."""

    directory: RunDirectory | None
    progress: Progress
    group: Group
    requests: Requests
    validate: Callable[[Validate], Validated] | None
    checkpoint: Callable[[Checkpoint], Saved]
    _answered_at_end: list[ControlRequest] = field(default_factory=list)

    def attend(self) -> bool:
        """Do the commands that are waiting, and say whether there were any."""
        directory, group = self.directory, self.group
        if directory is None:
            return False
        if group.rank == 0 and directory.mailbox.has_mail() and not directory.check_lost():
            self.requests.ask(MAIL)
            if group.size == 1:
                self.requests.agree()
        if not self.requests.mail:
            return False
        self.requests.agree()
        self.requests.withdraw(MAIL)
        for request in group.from_main(directory.mailbox.take):
            self._do(request)
        return True

    def _do(self, request: ControlRequest) -> None:
        match request.command:
            case "validate" if self.validate is None:
                self._answer(request, {"error": "This run has no validation set."})
            case "validate" if self.validate is not None:
                # Nothing is decided from it, so looking changes no weight.
                self._answer(request, scalars(self.validate(Glance()).metrics))
            case "checkpoint":
                self._answer(request, {"path": str(self.checkpoint(Checkpoint()).path)})
            case command:
                self.requests.ask(PAUSE if command == "pause" else STOP)
                self._answered_at_end.append(request)

    def finish(self) -> None:
        """Answer a pause or a stop, now that the work has ended and its checkpoint is stored."""
        while self._answered_at_end and self.directory is not None:
            path = self.directory.saved_path(self.progress.step)
            self._answer(self._answered_at_end.pop(), {"path": path and str(path)})

    def _answer(self, request: ControlRequest, reply: dict[str, Any]) -> None:
        if self.directory is not None and self.group.rank == 0:
            head = {"step": self.progress.step, "epoch": self.progress.epoch}
            self.directory.mailbox.answer(request, as_json(head | reply).encode())
