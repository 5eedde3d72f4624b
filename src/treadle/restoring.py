"""Where a run starts: its own directory, another run, a set of weights, or nothing."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treadle import frameworks
from treadle.data.source import Position
from treadle.description import changes
from treadle.errors import StorageError, UsageError, warn
from treadle.learner import State
from treadle.saving import Saver
from treadle.storage import files, manifest, tensors
from treadle.storage.checkpoint import StoredCheckpoint, from_parts
from treadle.storage.directory import Rejected, RunDirectory


@dataclass(frozen=True)
class Weights:
    """What `weights` returns."""

    path: Path


def weights(path: str | os.PathLike[str]) -> Weights:
    """For `Run(start_from=)`: take only the weights, and start at step 0.

    `path` is a checkpoint, a run directory (its newest checkpoint) or a safetensors file.
    """
    return Weights(files.as_path("The path of the weights", path))


@dataclass(frozen=True)
class Restorer:
    """Loads the parts that a `Saver` saves."""

    saver: Saver
    note: Callable[[str], None]

    def restore(self, start_from: Any) -> bool:
        """Restore, and say whether it was from the run's own directory."""
        if not isinstance(start_from, Weights | None):
            start_from = files.as_path("start_from", start_from)
        directory, group = self.saver.directory, self.saver.group
        if directory is None:
            self._start(start_from)
            return False
        opened: list[tuple[StoredCheckpoint | None, Rejected]] = []

        def open_directory() -> Path | None:
            stack.enter_context(directory.locked())
            found, rejected = directory.open()
            opened.append((found, rejected))
            return found.path if found else None

        with ExitStack() as stack:
            path = group.from_main(open_directory)
            if path is None:
                self._start(start_from)
            else:
                self._resume(self._seen_by_all(path), directory)
            # Only now is it certain that the run will go on, so only now may the disk change.
            if path is None and group.from_main(directory.history.path.exists):
                self.note(f"{directory.path} has no checkpoint, so the run starts again.")
            group.from_main(lambda: directory.go_back_to(*opened[0]))
        return path is not None

    def _seen_by_all(self, path: Path) -> StoredCheckpoint:
        seen = self.saver.group.gather(path.exists())
        if not all(seen):
            raise StorageError(
                f"Process {seen.index(False)} cannot see {path}. Put the run on a file system "
                "that all machines share, at the same path."
            )
        return StoredCheckpoint(path)

    def _resume(self, stored: StoredCheckpoint, directory: RunDirectory) -> None:
        settings = stored.read("settings")
        now = self.saver.description.settings(Position(**stored.read("progress")["position"]))
        if differences := "; ".join(filter(None, (changes(settings[k], now[k]) for k in now))):
            raise UsageError(
                f"The run in {directory.path} cannot resume with other settings: {differences}. "
                f"Put them back, or use a new directory. To carry on from this run there, add "
                f"start_from={str(directory.path)!r}, or treadle.weights(...) for its weights."
            )
        self._load(stored, settings)
        progress = self.saver.progress
        # A launch that was killed before it could save is counted only in the status.
        status = self.saver.group.from_main(directory.status)
        progress.restarts = max(progress.restarts, status.get("restarts", 0)) + 1
        self.saver.mark_saved()
        self.note(f"Resumed {directory.path} at step {progress.step:,}.")
        with self.saver.learner.working():
            old, new = stored.read("environment"), self.saver.description.environment()
        if differences := changes(old, new):
            self.note(f"The bits may differ from an unbroken run's: {differences}.")

    def _start(self, start_from: Weights | Path | None) -> None:
        if isinstance(start_from, Weights):
            self.saver.learner.load_weights(self._weights(start_from.path))
            self.note(f"Starting from the weights of {start_from.path}.")
        elif start_from is not None:
            self._carry_on(self._find(start_from))

    def _carry_on(self, stored: StoredCheckpoint) -> None:
        saver, settings = self.saver, stored.read("settings")
        self._load(stored, settings)
        progress, feed = saver.progress, saver.description.feed
        if settings["data"] != saver.description.settings(progress.position)["data"]:
            progress.position = feed.source._adopt(progress.position, feed.reading)
            progress.origin = (progress.step, replace(progress.position, cursor=None))
        saver.memory.start_afresh()
        # A validation that was under way there may have been of other data.
        saver.parts["validation"].load_state_dict({"open": None})
        self.note(f"Carrying on from {stored.path} at step {progress.step:,}.")

    def _load(self, stored: StoredCheckpoint, settings: Mapping[str, Any]) -> None:
        lazily = self.saver.learner.sharded
        state = State(stored.read("weights", lazily=lazily), stored.read("learner", lazily=lazily))
        self.saver.learner.restore(state, settings["learner"])
        for name, part in self.saver.parts.items():
            part.load_state_dict(stored.read(name))

    def _weights(self, path: Path) -> Mapping[str, Any]:
        lazily = self.saver.learner.sharded
        if not path.is_file():
            stored: Mapping[str, Any] = self._find(path).read("weights", lazily=lazily)
            return stored
        try:
            arrays = tensors.read(path)
        except ValueError as error:
            raise UsageError(
                f"{error}. Save the weights with safetensors: Treadle reads no pickle."
            ) from None
        kind = next((framework.NAME for framework in frameworks.loaded()), "numpy")
        return {
            name: from_parts(
                [([0] * len(raw.shape), raw)], raw.shape, raw.dtype, kind, lazily=lazily
            )
            for name, raw in arrays.items()
        }

    def _find(self, path: Path) -> StoredCheckpoint:
        return self._seen_by_all(self.saver.group.from_main(lambda: _sound_checkpoint(path)))


def _sound_checkpoint(path: Path) -> Path:
    """`path` if it is a checkpoint, or its newest sound one if it is a run directory."""
    if path.is_file():
        raise UsageError(
            f"start_from={str(path)!r} is a file. Pass its checkpoint's directory, or "
            "treadle.weights(path) for a safetensors file."
        )
    if (path / manifest.NAME).exists():
        try:
            return StoredCheckpoint(path).verify().path
        except manifest.Damaged as damage:
            raise StorageError(f"The checkpoint is damaged: {damage}. Use another.") from None
    found, rejected = RunDirectory(path).newest_sound()
    if found is None:
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise StorageError(
            f"start_from: {path} {problem}. Pass a run directory, or one of its checkpoints/step-N."
        )
    for _, reason in rejected:
        warn(f"A newer checkpoint is damaged: {reason}. Starting from {found.path.name}.")
    return found.path
