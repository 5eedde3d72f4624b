"""An output file or folder that appears whole or not at all, and never in place of other things."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.errors import UsageError
from treadle.storage.checkpoint import commit, manifest
from treadle.storage.fs import file_io, files
from treadle.storage.rundir import history, status_file
from treadle.storage.rundir.discovery import is_checkpoint

_OWN_FILES = (
    status_file.NAME,
    history.NAME,
    file_io.LOCK,
    "mlflow.db",
    "mlflow.json",
    "wandb.json",
)
_OWN_FOLDERS = (manifest.CHECKPOINTS, manifest.FROZEN)
_CONTENTS = ".treadle-export.json"
_ADVICE = "Check that its folder has room and that you may write to it"

# What each kind of output is called, and how it starts. A spreadsheet may have saved the CSV again.
_KINDS = {
    ".html": ("a report", rb"(?s)<!doctype html>.*<title>Treadle report</title>"),
    ".csv": (
        "an exported history",
        rb'(\xef\xbb\xbf)?"?step"?[,;]"?epoch("|[,;].*\b(train|valid)/)',
    ),
    ".safetensors": ("a safetensors file", rb"(?s).{4}\0{4}\s*\{"),
}


def checked(path: Path, suffix: str) -> Path:
    """Where writing to `path` would land. Raises unless a `suffix` file may be written there."""
    real = Path(os.path.realpath(path))
    if real.exists() and not real.is_file():
        raise UsageError(f"{path} is not a plain file. Give the name of a file to write.")
    check_outside_runs(path)
    kind, start = _KINDS[suffix]
    files.refuse_other_kind(path, kind, re.compile(start).match)
    return real


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """A hidden path to fill, which replaces `target` unless the block raises."""
    with files.explained(f"write {target}", _ADVICE), commit.single_file(target) as partial:
        yield partial


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """A hidden folder to fill, which then takes the place of an empty or an earlier one."""
    target = Path(os.path.realpath(path))
    check_outside_runs(path)
    with files.explained(f"write {path}", _ADVICE):
        _check_replaceable(path, target)
        partial, replaced = commit.hidden(target), commit.hidden(target, "replaced")
        partial.mkdir(parents=True)
        try:
            yield partial
            written = {name: files.describe(file) for name, file in sorted(_files_in(partial))}
            (partial / _CONTENTS).write_text(json.dumps(written))
            for entry in (*partial.rglob("*"), partial):
                files.sync(entry)
            if target.exists():
                os.rename(target, replaced)
            os.rename(partial, target)
        finally:
            if replaced.exists() and not target.exists():
                os.rename(replaced, target)
            for folder in (partial, replaced):
                shutil.rmtree(folder, ignore_errors=True)


def _check_replaceable(path: Path, target: Path) -> None:
    """A folder may hold only what was exported to it, as it was exported."""
    if Path.cwd().is_relative_to(target):
        raise UsageError(
            f"Exporting would replace the working directory {path}. Name a new folder."
        )
    if target.exists() and not target.is_dir():
        raise UsageError(f"{path} exists and is not a folder. Write to another path.")
    written = {}
    with suppress(FileNotFoundError, TypeError, ValueError):
        written = dict(json.loads(files.plain_file(target / _CONTENTS).read_bytes()))
    for name, file in _files_in(target):
        if name not in written or not file.is_file() or written[name] != [*files.describe(file)]:
            why = (
                "has changed since it was exported" if name in written else "Treadle did not write"
            )
            raise UsageError(
                f"{path} holds {name}, which {why}, so it is left as it is. Write to a new folder."
            )


def _files_in(folder: Path) -> Iterator[tuple[str, Path]]:
    for each in folder.rglob("*"):
        if (each.is_symlink() or not each.is_dir()) and each != folder / _CONTENTS:
            yield each.relative_to(folder).as_posix(), each


def check_outside_runs(path: Path) -> None:
    # Either side of a link may be the run's.
    if any(_belongs_to_a_run(Path(side(path))) for side in (os.path.realpath, os.path.abspath)):
        raise UsageError(f"{path} would be among a run's own files. Write to another path.")


def _belongs_to_a_run(path: Path) -> bool:
    if is_checkpoint(path.parent):
        return True
    own = [path] * (path.name in _OWN_FILES)
    own += [folder for folder in (path, *path.parents) if folder.name in _OWN_FOLDERS]
    return any(_looks_like_a_run(entry.parent) for entry in own)


def _looks_like_a_run(folder: Path) -> bool:
    """Looser than `open_run`, so that what is left of a damaged run is safe too."""
    return (folder / status_file.NAME).is_file() or any(
        map(is_checkpoint, folder.glob("checkpoints/*"))
    )
