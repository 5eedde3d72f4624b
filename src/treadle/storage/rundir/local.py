"""A run directory on a file system, which can lock, rename and append."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from treadle.core.distributed import Group
from treadle.core.frameworks import RawArray
from treadle.storage.checkpoint import commit, manifest
from treadle.storage.checkpoint.schema import FileEntry
from treadle.storage.checkpoint.snapshot import BeforeCommit, Snapshot
from treadle.storage.fs import file_io, files
from treadle.storage.rundir import backend, status_file
from treadle.storage.rundir.history_log import FileLog
from treadle.storage.rundir.mailbox import LocalMailbox
from treadle.storage.rundir.ownership import Ownership


class LocalBackend:
    """While it holds the lock it remembers the steps, and looks again to clean up."""

    def __init__(self, path: Path) -> None:
        self.log = FileLog(path)
        self.mailbox = LocalMailbox(path)
        self._path = path
        self._checkpoints = path / manifest.CHECKPOINTS
        self._frozen = path / manifest.FROZEN
        self._ownership = Ownership(path, self._checkpoints)
        self._left_with: tuple[object, ...] | None = None
        self._locked = self._entries_synced = False
        self._steps: dict[str, int] = {}
        """By the name of its folder."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self._left_with is not None and not self._path.is_dir():
            raise backend.changed_error(self._path)
        self._ownership.unshare_lock()
        with file_io.locked(self._path, backend.busy_message(self._path)):
            files.refuse_link(self._frozen)
            files.plain_file(self.log.path)
            self._scan()
            if self._has_changed():
                raise backend.changed_error(self._path)
            self._ownership.reset()
            self._locked = True
            try:
                yield
            finally:
                self._locked, self._left_with = False, self._fingerprint()

    def _fingerprint(self) -> tuple[object, ...]:
        newest = self._checkpoint(max(self._steps.values(), default=0)) / manifest.NAME
        found = (path.stat() if path.is_file() else None for path in (newest, self.log.path))
        manifest_mark, history_mark = (each and (each.st_size, each.st_mtime_ns) for each in found)
        return (newest, manifest_mark), history_mark, self._ownership.last_claim()

    def _has_changed(self) -> bool:
        """A history that no other launch has worked on may have been saved again by the user."""
        if self._left_with is None:
            return False
        pairs = zip(self._left_with, self._fingerprint(), strict=True)
        checkpoint, history, owner = (old != new for old, new in pairs)
        return checkpoint or (history and owner)

    def may_share_checkpoints(self) -> bool:
        return not self._ownership.owns_link()

    def claim(self) -> None:
        self._ownership.claim()

    def is_in_place(self) -> bool:
        with files.explained(f"write to {self._path}"):
            return self._ownership.holds()

    def fence(self) -> None:
        if not self.is_in_place():
            raise backend.changed_error(self._path)

    def steps(self) -> list[int]:
        if not self._locked:
            self._scan()
        return sorted(self._steps.values())

    def _scan(self) -> set[str]:
        """Note which checkpoints there are, and return the names of all else."""
        self._ownership.check_link()
        names = set(os.listdir(self._checkpoints) if self._checkpoints.is_dir() else ())
        steps = self._steps.copy()
        for name in steps.keys() - names:
            del steps[name]
        for name in names - steps.keys():
            if match := backend.STEP.fullmatch(name):
                files.refuse_link(self._checkpoints / name)
                if (self._checkpoints / name).is_dir():
                    steps[name] = int(match[1])
        self._steps = steps
        return names - steps.keys()

    def check_free_after(self, step: int) -> None:
        for name in sorted(self._scan()):
            if (match := backend.STEP.fullmatch(name)) and int(match[1]) > step:
                raise commit.in_the_way(self._checkpoints / name)

    def has(self, step: int) -> bool:
        return self._checkpoint(step).is_dir()

    def clear_leftovers(self) -> None:
        if leftovers := [*filter(commit.LEFTOVER.fullmatch, self._scan())]:
            commit.clear_leftovers(self._checkpoints, leftovers)
            self._scan()
        commit.clear_leftovers(self._frozen, file_io.names(self._frozen))

    def write(
        self, snapshot: Snapshot, step: int, group: Group, before_commit: BeforeCommit
    ) -> None:
        def synced(listed: Mapping[str, FileEntry]) -> Mapping[str, FileEntry]:
            self.fence()
            shared = before_commit(listed)
            # The entries of `checkpoints/` and of the history may be new.
            if not self._entries_synced:
                complete = self.log.path.exists()
                files.sync(self._path)
                self._entries_synced = complete
            return shared

        group.from_main(self.fence)
        commit.write(snapshot, self._checkpoint(step), group, synced)
        self._steps = self._steps | {backend.step_name(step): step}

    def writing(self) -> AbstractContextManager[None]:
        """Every clean-up looks for leftovers."""
        return nullcontext()

    def write_frozen(self, name: str, arrays: Mapping[str, RawArray]) -> FileEntry:
        path = self._path / name
        files.make_folder(path.parent)
        (partial := commit.hidden(path)).mkdir()
        try:
            entry = commit.write_arrays(partial / path.name, arrays)
            os.replace(partial / path.name, path)
        finally:
            shutil.rmtree(partial)
        files.sync(path.parent)
        return entry

    def remove(self, step: int) -> None:
        self.fence()
        commit.remove(self._checkpoint(step))
        self._forget_if_gone(step)

    def _forget_if_gone(self, step: int) -> None:
        if not self.has(step):
            self._steps = self._steps.copy()
            self._steps.pop(backend.step_name(step), None)

    def copy(self, step: int, name: str) -> None:
        self.fence()
        partial = commit.hidden(self._checkpoints / name)
        shutil.copytree(self._checkpoint(step), partial, symlinks=True)
        for file in filter(manifest.OWN_FILE.fullmatch, os.listdir(partial)):
            files.sync(partial / file)
        files.sync(partial)
        os.rename(partial, self._checkpoints / name)
        files.sync(self._checkpoints)

    def move(self, name: str, new_name: str) -> None:
        os.rename(self._checkpoints / name, self._checkpoints / new_name)
        # Before the history is cut back to an older one.
        files.sync(self._checkpoints)
        self._scan()

    def write_status(self, status: dict[str, Any]) -> None:
        path = self._path / status_file.NAME
        # Without the first one, a history would pass for someone else's.
        with files.replacing(path, durably=not path.exists()) as file:
            file.write(status_file.to_bytes(status))

    def _checkpoint(self, step: int) -> Path:
        return self._checkpoints / backend.step_name(step)
