"""What a run directory needs from the disk or the store that it lies in."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from treadle.core.distributed import Group
from treadle.core.frameworks import RawArray
from treadle.errors import StorageError
from treadle.storage.checkpoint.schema import FileEntry
from treadle.storage.checkpoint.snapshot import BeforeCommit, Snapshot
from treadle.storage.fs.locations import Location
from treadle.storage.rundir.history_log import HistoryLog
from treadle.storage.rundir.mailbox import Mailbox

STEP = re.compile(r"step-([0-9]{9}|[1-9][0-9]{9,})")


def step_name(step: int) -> str:
    return f"step-{step:09d}"


class StorageBackend(Protocol):
    """The mechanics. What to keep and what to refuse is for `RunDirectory` to say.

    Whatever changes something is for the main process, inside `locked`.
    """

    @property
    def log(self) -> HistoryLog: ...

    @property
    def mailbox(self) -> Mailbox: ...

    def locked(self) -> AbstractContextManager[None]:
        """Keep other launches out, and check that none has worked here since this one did."""

    def claim(self) -> None:
        """Before work: mark the directory as this launch's, for `is_in_place`."""

    def is_in_place(self) -> bool:
        """Whether the path still leads to the directory that was claimed. It asks no store."""

    def fence(self) -> None:
        """Before a change: raise if the directory is known not to be this launch's any more."""

    def may_share_checkpoints(self) -> bool:
        """Whether they lie behind a link, with no proof that this very directory made them."""

    def check_free_after(self, step: int) -> None:
        """Refuse anything that is no checkpoint, and has the name of one that is still to come."""

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""

    def has(self, step: int) -> bool:
        """Whether that step has a checkpoint."""

    def clear_leftovers(self) -> None:
        """Finish or undo what a kill or a failure interrupted."""

    def write(
        self, snapshot: Snapshot, step: int, group: Group, before_commit: BeforeCommit
    ) -> None:
        """Save a checkpoint, as `commit.write` does. Every process of `group` calls it."""

    def writing(self) -> AbstractContextManager[None]:
        """Around writes by any process. If one fails, `clear_leftovers` looks for what it left."""

    def write_frozen(self, name: str, arrays: Mapping[str, RawArray]) -> FileEntry:
        """Save a file that checkpoints share, on any process, and return its manifest entry."""

    def remove(self, step: int) -> None:
        """Delete a checkpoint, unless someone has put files of their own in it."""

    def copy(self, step: int, name: str) -> None:
        """Copy a checkpoint, to a name that no clean-up deletes."""

    def move(self, name: str, new_name: str) -> None:
        """Give a checkpoint, which may be damaged, another name."""

    def write_status(self, status: dict[str, Any]) -> None: ...


def busy_message(path: Location) -> str:
    return (
        f"{path} is locked: another run is already working in it. "
        "Wait for that one, stop it, or use another directory."
    )


class DirectoryLost(StorageError):
    """The directory is no longer the one that this launch has worked in."""


def changed_error(path: Location) -> DirectoryLost:
    return DirectoryLost(
        f"{path} has changed since this Run last used it. Make a new Run, which will go on from "
        "the newest checkpoint. To keep this one's state first, call run.checkpoint(another_path)."
    )
