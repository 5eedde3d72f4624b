"""Curves in TensorBoard."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from treadle.errors import UsageError
from treadle.sinks.points import Curves, earlier_rows, history_length
from treadle.sinks.tracker import Tracker, require
from treadle.storage.files import as_path


class TensorBoard(Tracker):
    """Writes the history as event files in `directory`: by default the run's `tensorboard/`.

    A resumed run replaces the steps that it redoes, and adds those that the files lack. Give each
    run a directory of its own. It needs neither PyTorch nor TensorFlow.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        require("TensorBoard", "tensorboard", "tensorboard")
        super().__init__()
        self._folder = None if directory is None else as_path("directory", directory)
        self._path: Path | None = None
        self._curves = Curves()

    def write(self, row: Mapping[str, Any]) -> None:
        self._step = row["step"]
        self._append([row])

    def _is_open(self) -> bool:
        return self._path is not None and self._path.exists()

    def _open(self) -> None:
        from treadle.sinks import event_files

        self._path, run = None, self._directory
        folder = self._folder or (run and run / "tensorboard")
        if folder is None:
            raise UsageError(
                "TensorBoard has nowhere to write. Pass Run(directory=) or TensorBoard(directory)."
            )
        # The last step is written again: the files and the history may differ in its validations.
        since = min(self._step, event_files.last_step(folder))
        # Files elsewhere may be another run's, so they are only superseded.
        if run is not None and folder.is_relative_to(run):
            event_files.cut(folder, since)
        self._path, self._curves = event_files.begin(folder, since), Curves()
        self._append(earlier_rows(run, history_length(run), since))

    def _append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        from treadle.sinks import event_files

        # A failure may leave half an event, so nothing more is added until the next `start`.
        path, self._path = self._path, None
        if path is not None:
            with path.open("ab") as file:
                file.writelines(map(event_files.record, filter(None, map(self._curves.add, rows))))
            self._path = path
