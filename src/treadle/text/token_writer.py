"""Writing token files that fairseq and NaturalCC read."""

import array
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from treadle.errors import UsageError
from treadle.storage.fs import files
from treadle.text.failures import writing
from treadle.text.padding import as_array
from treadle.text.token_file import (
    DTYPES,
    LAST_NATURALCC_CODE,
    SUFFIX,
    TOKEN_SUFFIXES,
    TokenFile,
    is_index,
    write_index,
)

_LONGEST = 2**31 - 1


def write_tokens(
    path: str | os.PathLike[str], sequences: Iterable[Any], *, dtype: DTypeLike = "int32"
) -> TokenFile:
    """Write sequences of ids to a `.bin` (fairseq) or `.mmap` (NaturalCC) file and its `.idx`.

    They are taken one at a time, so a generator may yield more than fits in memory. An id that
    `dtype` cannot hold is an error. A kill leaves the old pair, the new pair, or no index.
    """
    path = files.as_path("A token file's path", path)
    _check_name(path)
    code, index_path = _code(dtype, path), path.with_suffix(SUFFIX)
    _check_kind(path, index_path)
    tokens, index = _partial_path(path), _partial_path(index_path)
    with ExitStack() as stack:
        stack.callback(_lock(index_path))
        for partial in (tokens, index):
            stack.callback(partial.unlink, missing_ok=True)
        lengths = _write_sequences(tokens, sequences, DTYPES[code])
        with writing(path):
            with index.open("wb") as file:
                write_index(file, code, lengths)
            files.sync(tokens)
            files.sync(index)
            # The old index must be gone before the new tokens appear, as their sizes may agree.
            index_path.unlink(missing_ok=True)
            files.sync(path.parent)
            for partial, final in ((tokens, path), (index, index_path)):
                os.replace(partial, final)
                files.sync(path.parent)
        return TokenFile(path)


def _write_sequences(
    path: Path, sequences: Iterable[Any], dtype: np.dtype[Any]
) -> NDArray[np.int32]:
    lengths, limits = array.array("i"), np.iinfo(dtype)
    with writing(path):
        file = path.open("wb")
    try:
        # The loop is outside `writing`, so that an OSError of the user's generator stays theirs.
        for place, sequence in enumerate(sequences):
            ids = _as_ids(place, sequence, limits)
            with writing(path):
                file.write(ids.astype(dtype).data)
            lengths.append(len(ids))
    finally:
        with writing(path):
            file.close()
    return np.asarray(lengths, np.int32)


def _as_ids(place: int, sequence: Any, limits: "np.iinfo[Any]") -> NDArray[Any]:
    ids = as_array(sequence)
    if ids is None or ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise UsageError(
            f"Sequence {place:,} is a {type(sequence).__name__} that is not one row of whole "
            "numbers. Pass a list, array or tensor of ids for each sequence."
        )
    if len(ids) > _LONGEST:
        raise UsageError(f"Sequence {place:,} has over {_LONGEST:,} tokens. Split it.")
    for extreme in (int(ids.min()), int(ids.max())) if len(ids) else ():
        if not limits.min <= extreme <= limits.max:
            raise UsageError(
                f"Sequence {place:,} has the id {extreme:,}, and {limits.dtype} holds "
                f"{limits.min:,} to {limits.max:,}. Pass a wider dtype=."
            )
    return ids


def _check_name(path: Path) -> None:
    if path.suffix not in TOKEN_SUFFIXES:
        raise UsageError(f"{path} must end in .bin (for fairseq) or .mmap (for NaturalCC).")
    for other in map(path.with_suffix, TOKEN_SUFFIXES):
        if other != path and other.exists():
            raise UsageError(
                f"{path.name} would take over the index of {other}. Remove that file, or use "
                "another name."
            )


def _check_kind(path: Path, index_path: Path) -> None:
    """Only an index tells tokens from other bytes, such as a model's weights in a `.bin`."""
    files.refuse_other_kind(index_path, "an index of tokens", is_index)
    indexed = index_path.exists() or _partial_path(index_path).exists()
    files.refuse_other_kind(path, "a token file with an index", lambda _: indexed)


def _code(dtype: Any, path: Path) -> int:
    codes = {
        known.name: code
        for code, known in DTYPES.items()
        if known.kind in "iu" and (path.suffix == ".bin" or code <= LAST_NATURALCC_CODE)
    }
    try:
        return codes[np.dtype(dtype).name]
    except (TypeError, KeyError):
        raise UsageError(
            f"A {path.suffix} file cannot be written with dtype={dtype!r}. "
            f"Pass one of: {', '.join(codes)}."
        ) from None


def _lock(index_path: Path) -> Callable[[], None]:
    """Two writers could leave one's tokens beside the other's index."""
    busy = (
        f"Another writer is making {index_path}. Write token files from one process, "
        "before training starts."
    )
    with writing(index_path):
        return files.take_lock(index_path.with_name(f".{index_path.name}.lock"), busy)


def _partial_path(path: Path) -> Path:
    """Always the same hidden name, so that the next try replaces what a kill left."""
    return path.with_name(f".{path.name}.partial")
