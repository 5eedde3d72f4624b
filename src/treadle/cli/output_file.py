"""An output file that appears whole or not at all, and never in place of another kind of file."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.cli.runs import is_checkpoint
from treadle.errors import UsageError
from treadle.storage.checkpoint import commit, manifest
from treadle.storage.fs import file_io, files
from treadle.storage.rundir import history, status_file

_OWN_FILES = (
    status_file.NAME,
    history.NAME,
    file_io.LOCK,
    "mlflow.db",
    "mlflow.json",
    "wandb.json",
)
_OWN_FOLDERS = (manifest.CHECKPOINTS, manifest.FROZEN)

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
        raise UsageError(f"{path} is not a plain file. Give -o the name of a file to write.")
    # Either side of a link may be the run's.
    if _belongs_to_a_run(real) or _belongs_to_a_run(Path(os.path.abspath(path))):
        raise UsageError(f"{path} would be among a run's own files. Write to another path.")
    kind, start = _KINDS[suffix]
    files.refuse_other_kind(path, kind, re.compile(start).match)
    return real


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """A hidden path to fill, which replaces `target` unless the block raises."""
    advice = "Check that its folder has room and that you may write to it"
    with files.explained(f"write {target}", advice), commit.single_file(target) as partial:
        yield partial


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
