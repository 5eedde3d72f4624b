"""A run directory on a file system, which can lock, rename and append."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.addresses import Place
from treadle.errors import StorageError
from treadle.frameworks import Raw
from treadle.group import Group
from treadle.storage import commit, files, manifest, places, site, status_file, untrusted
from treadle.storage.logs import FileLog
from treadle.storage.mailbox import FolderMailbox
from treadle.storage.snapshot import Snapshot


class OnDisk:
    """A `Site`."""

    def __init__(self, path: Path) -> None:
        self.log = FileLog(path)
        self.mailbox = FolderMailbox(path)
        self._path = path
        self._checkpoints = path / manifest.CHECKPOINTS
        self._frozen = path / manifest.FROZEN
        self._left_as: object = None
        self._entries_synced = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        with places.locked(self._path, site.busy(self._path)):
            files.refuse_link(self._frozen)
            untrusted.plain_file(self.log.path)
            if self._left_as not in (None, self._fingerprint()):
                raise site.changed(self._path)
            try:
                yield
            finally:
                self._left_as = self._fingerprint()

    def _fingerprint(self) -> object:
        history = self.log.path.stat() if self.log.path.exists() else None
        return history and (history.st_size, history.st_mtime_ns), self.steps()[-1:]

    def in_use(self) -> bool | None:
        return files.is_locked(untrusted.plain_file(self._path / places.LOCK))

    def steps(self) -> list[int]:
        found = []
        for entry in self._entries():
            if match := site.STEP.fullmatch(entry.name):
                files.refuse_link(Path(entry.path))
                found += [int(match[1])] * entry.is_dir()
        return sorted(found)

    def has(self, step: int) -> bool:
        return self._checkpoint(step).is_dir()

    def folders(self) -> list[Place]:
        return [Path(each.path) for each in self._entries() if each.is_dir(follow_symlinks=False)]

    def _entries(self) -> list[os.DirEntry[str]]:
        self._check_checkpoints()
        return list(os.scandir(self._checkpoints)) if self._checkpoints.is_dir() else []

    def _check_checkpoints(self) -> None:
        """A link may put the checkpoints on another disk, but may not reach another run's."""
        if self._checkpoints.is_symlink():
            beside = self._checkpoints.resolve().parent
            if beside != self._path.resolve() and (beside / status_file.NAME).exists():
                raise StorageError(
                    f"{self._checkpoints} is a symbolic link into another run, {beside}, whose "
                    "checkpoints this one would delete. Remove the link, and use start_from=."
                )

    def clear_leftovers(self) -> None:
        self._check_checkpoints()
        commit.clear_leftovers(self._checkpoints)
        commit.clear_leftovers(self._frozen)

    def write(
        self,
        snapshot: Snapshot,
        step: int,
        group: Group,
        before_commit: Callable[[], Mapping[str, Any]],
    ) -> None:
        def synced() -> Mapping[str, Any]:
            shared = before_commit()
            # The entries of `checkpoints/` and of the history may be new.
            if not self._entries_synced:
                complete = self.log.path.exists()
                files.sync(self._path)
                self._entries_synced = complete
            return shared

        commit.write(snapshot, self._checkpoint(step), group, synced)

    def write_frozen(self, name: str, arrays: Mapping[str, Raw]) -> dict[str, Any]:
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

    def remove_frozen(self, name: str) -> None:
        (self._path / name).unlink()

    def remove(self, step: int) -> None:
        commit.remove(self._checkpoint(step))

    def set_aside(self, step: int, name: str) -> None:
        os.rename(self._checkpoint(step), self._checkpoints / name)
        # Before the history is cut back to an older one.
        files.sync(self._checkpoints)

    def write_status(self, status: dict[str, Any]) -> None:
        path = self._path / status_file.NAME
        first = not path.exists()
        with files.replacing(path) as file:
            file.write(status_file.to_bytes(status))
        # Without the first one, a history would pass for someone else's.
        if first:
            files.sync(self._path)

    def _checkpoint(self, step: int) -> Path:
        return self._checkpoints / site.step_name(step)
