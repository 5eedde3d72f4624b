"""Checkpoints on their way to an object store. While it is out, they wait on the local disk."""

import contextlib
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from treadle.core.distributed import Group, on_every_process
from treadle.errors import StorageError
from treadle.storage.checkpoint import commit, manifest, tensors
from treadle.storage.checkpoint.schema import FileEntry
from treadle.storage.checkpoint.snapshot import Snapshot, count_not_finite
from treadle.storage.fs import drivers, files
from treadle.storage.fs.background import CancelCheck
from treadle.storage.fs.locations import Address
from treadle.storage.rundir import backend

_PAUSES_PER_TIMEOUT = 8


class Upload(Struct):
    """One save. `write` may be repeated."""

    step: int
    snapshot: Snapshot
    write: Callable[[Snapshot, CancelCheck], None]
    finish: Callable[[CancelCheck], None]
    """For the main process, once this and all before it are stored."""
    spares: Callable[[int], bool]
    """Whether an earlier step's checkpoint is worth having beside this one."""
    shared: Mapping[str, FileEntry]
    """The manifest entries of the frozen files that the store has."""
    not_finite: int = 0
    on_disk: dict[str, Path] | None = None


class Backlog:
    """The saves that `target` lacks: a run's directory, or one checkpoint's address.

    Each process of the group holds its own files. For a run, the local folder is laid out as the
    run is, so that a copy puts everything in its place.
    """

    def __init__(
        self, target: Address, name: str, rows: Callable[[], Mapping[str, bytes]] | None = None
    ) -> None:
        """`name` is the same on all processes. A run has `rows`: its history's unsent objects."""
        self.waiting: list[Upload] = []
        self.give_way = threading.Event()
        """Set when a newer save is due. A `send` that meets an outage leaves the rest to it."""
        self.awaited = threading.Event()
        """A run's saves are not given up before this is set, so its last step is among them."""
        self._target = target
        self._folder = Path(tempfile.gettempdir(), f"treadle-unsent-{name}")
        self._rows = rows
        self._row_files: list[Path] = []
        self._disk_error: OSError | None = None

    def send(
        self, new: Upload, group: Group, outage: drivers.Outage, check_cancelled: CancelCheck
    ) -> None:
        """Upload what waits and then `new`."""

        def next_try() -> None:
            while self.waiting:
                self.waiting[0].write(self._snapshot(self.waiting[0]), check_cancelled)
                self._remove(self.waiting.pop(0), group)
                outage.end()
            group.from_main(partial(new.finish, check_cancelled))
            outage.end()

        def is_safe() -> bool:
            return new.on_disk is not None or not self.waiting

        def is_out_of_time() -> bool:
            awaited = self.awaited.is_set() or self._rows is None or self._disk_error is not None
            return outage.is_too_long() and awaited

        def wants_to_stop() -> bool:
            check_cancelled()
            wanted = self.give_way.is_set() or (outage.signalled() and not is_safe())
            return is_out_of_time() or (wanted and self._disk_error is None)

        def is_gone(old: Upload) -> bool:
            return not all(group.gather(all(map(Path.exists, (old.on_disk or {}).values()))))

        self._disk_error = None
        self.waiting.append(new)
        self._drop(is_gone, group)
        if len(self.waiting) > 1 or outage.given_up:
            self._spill(new, group)
        if outage.given_up and outage.cause is not None:
            raise self._final_error(outage.cause, group)
        while True:
            try:
                with drivers.giving_up_when(wants_to_stop):
                    return next_try()
            except StorageError as error:
                check_cancelled()
                if not is_safe() and self._disk_error is None:
                    self._spill(new, group)
                if not outage.may_pass(error, self._target):
                    raise self._final_error(error, group) from None
                outage.begin(error, self._status_text())
                drivers.pause_unless(
                    drivers.seconds("timeout") / _PAUSES_PER_TIMEOUT, wants_to_stop
                )
                if any(group.gather(is_out_of_time())):
                    raise self._final_error(error, group) from None
                if any(group.gather(self.give_way.is_set())) and is_safe():
                    return None

    def _snapshot(self, upload: Upload) -> Snapshot:
        if upload.on_disk is None:
            return upload.snapshot
        with files.explained(f"read {self._folder}"):
            arrays = {name: tensors.read(file) for name, file in upload.on_disk.items()}
        return replace(upload.snapshot, files=arrays)

    def _checkpoint(self, upload: Upload) -> Path:
        if self._rows is None:
            return self._folder / "checkpoint"
        return self._folder / manifest.CHECKPOINTS / backend.step_name(upload.step)

    def _spill(self, new: Upload, group: Group) -> None:
        """Put the newest save on the disk, which frees its memory, and drop those it supersedes."""
        snapshot, path = new.snapshot, self._checkpoint(new)
        paths = {k: (self._folder if k == snapshot.frozen else path) / k for k in snapshot.files}

        def write_own() -> dict[str, FileEntry]:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            for folder in (path, *(file.parent for file in paths.values())):
                files.make_folder(folder)
            return {name: write(name, file) for name, file in paths.items()}

        def write(name: str, file: Path) -> FileEntry:
            if name == snapshot.frozen and any(name in (e.on_disk or ()) for e in self.waiting):
                return FileEntry(*files.describe(file))
            return commit.write_arrays(file, snapshot.files[name])

        def write_manifest() -> None:
            self._write_rows()
            shared = {k: entry for k, entry in new.shared.items() if k == snapshot.frozen}
            listed = shared | {name: entry for own in written for name, entry in own.items()}
            fields = {**snapshot.fields, "not_finite": new.not_finite, "files": listed}
            with files.replacing(path / manifest.NAME) as file:
                file.write(manifest.to_bytes(fields))

        new.not_finite = sum(group.gather(count_not_finite(snapshot.files, snapshot.fields)))
        self._drop(lambda old: old.step == new.step, group)
        try:
            written = on_every_process(group, write_own)
            group.from_main(write_manifest)
        except OSError as error:
            self._disk_error = error
            self._remove(new, group)
            return
        new.snapshot, new.on_disk = replace(snapshot, files={}), paths
        self._drop(lambda old: not new.spares(old.step) and old.not_finite >= new.not_finite, group)

    def _write_rows(self) -> None:
        rows = {self._folder / name: content for name, content in (self._rows or dict)().items()}
        for path, content in rows.items():
            with files.replacing(path) as file:
                file.write(content)
        for old in set(self._row_files) - set(rows):
            old.unlink(missing_ok=True)
        self._row_files = list(rows)

    def _drop(self, superseded: Callable[[Upload], bool], group: Group) -> None:
        for old in [*filter(superseded, self.waiting[:-1])]:
            self.waiting = [each for each in self.waiting if each is not old]
            self._remove(old, group)

    def _remove(self, upload: Upload, group: Group) -> None:
        if upload.on_disk is not None or self._disk_error is not None:
            held = any(each.on_disk is not None for each in self.waiting)
            doomed = self._checkpoint(upload) if held else self._folder
            # Processes may share the disk, so none goes on before all have done.
            on_every_process(group, partial(shutil.rmtree, doomed, ignore_errors=True))

    def _status_text(self) -> str:
        if self._disk_error is not None:
            return f"The checkpoint waits in memory, since the disk failed: {self._disk_error}"
        where = f", and what the store lacks waits in {self._folder}" if self.waiting else ""
        return (
            f"{'The run waits' if self.awaited.is_set() else 'Training goes on'} meanwhile{where}"
        )

    def _final_error(self, error: StorageError, group: Group) -> StorageError:
        """What is on the disk waits on, for a script that catches the error and saves again."""
        held = self.waiting = [each for each in self.waiting if each.on_disk is not None]
        if not held:
            return error
        if group.rank == 0:
            with contextlib.suppress(OSError):
                self._write_rows()
        newest = held[-1]
        source = self._checkpoint(newest) if self._rows is None else self._folder
        text = f"{error} Step {newest.step:,} is not in the store, but on this disk, in {source}."
        if group.size > 1:
            text += " Each machine has its own shards in a folder of that name: copy them together."
        if self._rows is None:
            return type(error)(f"{text} Copy what that folder holds into {self._target}.")
        text += (
            f" Copy what that folder holds into {self._target} before you run the command again, "
            "unless another launch has worked there since. Or pass it as start_from=, with a new "
            "directory"
        )
        if (frozen := newest.snapshot.frozen) is not None and frozen not in (newest.on_disk or ()):
            text += f", once you have copied the run's {manifest.FROZEN}/ into it"
        return type(error)(f"{text}.")
