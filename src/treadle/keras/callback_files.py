"""The files that Keras's callbacks write, kept whole through a kill and a resume."""

import csv
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle.keras import _compat

_SAVING = ("save", "save_weights")


@contextmanager
def saving_atomically(model: Any, rank: int) -> Iterator[None]:
    """Inside, a file that the model saves replaces the earlier one only once it is complete."""
    names = [name for name in _SAVING if name not in vars(model)]
    vars(model).update({n: functools.partial(_save, getattr(model, n), rank) for n in names})
    try:
        yield
    finally:
        for name in names:
            del vars(model)[name]


def _save(save: Callable[..., Any], rank: int, filepath: Any, *more: Any, **options: Any) -> Any:
    # An object store shows a file only when it is whole, and other options may ask or make folders.
    plain = not more and options in ({}, {"overwrite": True})
    is_path = isinstance(filepath, str | os.PathLike) and "://" not in str(filepath)
    if not (plain and is_path and (target := Path(filepath).resolve()).parent.is_dir()):
        return save(filepath, *more, **options)
    # Keras chooses the format by the name, so that stays.
    folder = target.with_name(f".{target.name}.{rank}.partial")
    folder.mkdir(exist_ok=True)
    try:
        save(str(written := folder / Path(filepath).name))
        with written.open("rb+") as file:
            os.fsync(file.fileno())
        written.replace(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return None


def text_of(logger: Any) -> str:
    """What the file of a `CSVLogger` holds."""
    with suppress(FileNotFoundError), _compat.open_file(logger.filename, "rb") as file:
        return str(file.read().decode())
    return ""


def reopen(logger: Any, text: str | None) -> None:
    """Have a restored `CSVLogger` go on after `text`, without the rows that will be made again."""
    if logger.csv_file is not None:
        logger.csv_file.close()
    if text is not None and text != text_of(logger):
        with _compat.open_file(logger.filename, "wb") as file:
            file.write(text.encode())
    logger.csv_file, logger.writer = _compat.open_file(logger.filename, "a"), None
    # Left to make its own writer, the logger would repeat the header.
    if logger.keys is not None and text:
        names = ["epoch", *logger.keys]
        logger.writer = csv.DictWriter(logger.csv_file, names, delimiter=logger.sep)
