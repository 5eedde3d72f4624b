"""A run directory: its lock, its status and its set of checkpoints."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import StorageError, UsageError, warn
from treadle.storage import commit, files, manifest
from treadle.storage.checkpoint import StoredCheckpoint
from treadle.storage.history import HistoryFile
from treadle.storage.mailbox import Mailbox
from treadle.storage.manifest import Damaged
from treadle.storage.snapshot import Snapshot

STATUS = "run.json"

_LOCK = ".lock"
_STEP = re.compile(r"step-(\d{9,})")

Rejected = list[tuple[Path, Damaged]]


class RunDirectory:
    """Only the main process changes it, and only while it holds the lock."""

    def __init__(self, path: Path, keep: int | None = None) -> None:
        self.path = path
        self.history = HistoryFile(path)
        self.mailbox = Mailbox(path)
        self.frozen: dict[str, Any] = {}
        """The manifest entries of the shared files that are known to be sound."""
        self._keep = keep
        self._checkpoints = path / "checkpoints"
        self._left_as: object = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other launches out, and check that none has worked here since this one did."""
        busy = (
            f"{self.path} is locked: another run is already working in it. "
            "Wait for that one, stop it, or use another directory."
        )
        with files.explained(f"use {self.path} as a run directory"):
            # `in_use` holds the lock for an instant, which must not turn a launch away.
            release = files.take_lock(self.path / _LOCK, busy, timeout=0.25)
        try:
            if self._left_as not in (None, self._fingerprint()):
                raise StorageError(
                    f"{self.path} has changed since this Run last used it. "
                    "Make a new Run, which will go on from the newest checkpoint."
                )
            try:
                yield
            finally:
                self._left_as = self._fingerprint()
        finally:
            release()

    def in_use(self) -> bool:
        """Whether a launch holds the lock. This changes nothing, and needs no right to write."""
        import fcntl  # Windows lacks it, and nothing else here needs it.

        try:
            with (self.path / _LOCK).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _fingerprint(self) -> object:
        history = self.history.path.stat() if self.history.path.exists() else None
        return history and (history.st_size, history.st_mtime_ns), self.steps()[-1:]

    def checkpoint_path(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:09d}"

    def manages(self, path: Path) -> bool:
        """Whether `path` is one that the clean-up may delete."""
        same_folder = path.parent.resolve() == self._checkpoints.resolve()
        return same_folder and _STEP.fullmatch(path.name) is not None

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        entries = self._checkpoints.iterdir() if self._checkpoints.is_dir() else ()
        matches = (_STEP.fullmatch(entry.name) for entry in entries if entry.is_dir())
        return sorted(int(match[1]) for match in matches if match)

    def newest_sound(self) -> tuple[StoredCheckpoint | None, Rejected]:
        """The newest checkpoint that verifies, and the newer ones that do not. Changes nothing."""
        rejected: Rejected = []
        for step in reversed(self.steps()):
            path = self.checkpoint_path(step)
            try:
                return StoredCheckpoint(path).verify(), rejected
            except Damaged as damage:
                rejected.append((path, damage))
        if rejected:
            raise StorageError(
                f"Every checkpoint in {self.path} is damaged: "
                f"{'; '.join(str(damage) for _, damage in rejected)}. "
                "Bring one back from a backup, or use a new directory to start again."
            )
        return None, rejected

    def open(self) -> tuple[StoredCheckpoint | None, Rejected]:
        """Clear what a kill left behind, and find the checkpoint to resume from."""
        with files.explained(f"read {self.path}"):
            commit.clear_leftovers(self._checkpoints)
            commit.clear_leftovers(self.path / manifest.FROZEN)
            found, rejected = self.newest_sound()
            status = self.status()
        if found is None and status.get("saved"):
            raise StorageError(
                f"The run in {self.path} had checkpoints, and they are gone. Bring them back, "
                "or delete the directory to start again."
            )
        if found is None and not status:
            for path in (self.path / STATUS, self.history.path):
                if path.exists() and path.stat().st_size:
                    raise UsageError(
                        f"{path} is not part of a Treadle run, and a run here would overwrite "
                        "it. Move it, or use another directory."
                    )
        return found, rejected

    def go_back_to(self, found: StoredCheckpoint | None, rejected: Rejected) -> None:
        """Drop all that came after a checkpoint, or everything if there is none."""
        with files.explained(f"write to {self.path}"):
            for path, damage in rejected:
                aside = _unused(path.with_name(f"damaged-{path.name}"))
                os.rename(path, aside)
                warn(
                    f"The checkpoint {path.name} is damaged: {damage}. It was set aside as "
                    f"{aside.name}, and the run goes on from {found and found.path.name}."
                )
            self._checkpoints.mkdir(exist_ok=True)
            self.mailbox.clear()
            self.history.cut(found.fields["history_bytes"] if found else 0)
        listed = found.fields["files"] if found else {}
        self.frozen = {k: v for k, v in listed.items() if manifest.FROZEN_FILE.fullmatch(k)}

    def frozen_on_disk(self) -> dict[str, Any]:
        """The shared files that a new checkpoint need not write again."""
        self.frozen = {name: e for name, e in self.frozen.items() if (self.path / name).is_file()}
        return self.frozen

    def before_commit(self, snapshot: Snapshot) -> dict[str, Any]:
        """Put on the disk what a new checkpoint refers to, and return the shared files' entries."""
        name = snapshot.frozen
        if name is None:
            self.frozen = {}
        elif name not in self.frozen:
            self.frozen = {name: self._write_frozen(self.path / name, snapshot.files[name])}
        # The checkpoint records the history's length.
        self.history.sync()
        files.sync(self.path)
        return self.frozen

    def _write_frozen(self, path: Path, arrays: dict[str, Any]) -> dict[str, Any]:
        partial = commit.hidden(path)
        partial.mkdir(parents=True)
        try:
            entry = commit.write_arrays(partial / path.name, arrays)
            os.replace(partial / path.name, path)
        finally:
            shutil.rmtree(partial)
        files.sync(path.parent)
        return entry

    def clean_up(self, best: int | None) -> None:
        """Delete all checkpoints but the newest and the best, and files that none refers to."""
        for step in self.steps()[: -self._keep] if self._keep else ():
            if step != best:
                commit.remove(self.checkpoint_path(step))
        shared = [
            name
            for path in self.path.glob(f"{manifest.FROZEN}/*")
            if manifest.FROZEN_FILE.fullmatch(name := f"{manifest.FROZEN}/{path.name}")
        ]
        if unused := set(shared) - set(self.frozen):
            for checkpoint in self._checkpoints.iterdir():
                try:
                    unused -= set(manifest.read(checkpoint)["files"])
                except OSError:
                    continue
            for name in unused:
                (self.path / name).unlink()

    def status(self) -> dict[str, Any]:
        """What `run.json` says. It only informs, so one that cannot be read counts as empty."""
        try:
            status = json.loads((self.path / STATUS).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        return status if isinstance(status, dict) and "treadle" in status else {}

    def write_status(self, status: dict[str, Any]) -> None:
        partial = self.path / f".{STATUS}.partial"
        with files.explained(f"write to {self.path}"):
            partial.write_text(json.dumps(status, indent=1) + "\n")
            if not (self.path / STATUS).exists():
                # Without this file, a history would pass for someone else's.
                files.sync(partial)
            os.replace(partial, self.path / STATUS)


def _unused(path: Path) -> Path:
    candidates = (path.with_name(f"{path.name}-{n}") if n else path for n in range(1 << 30))
    return next(candidate for candidate in candidates if not candidate.exists())
