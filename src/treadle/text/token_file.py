"""Reading the memory-mapped token files of fairseq, NaturalCC and Megatron."""

import operator
import os
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from treadle.core.arguments import flag
from treadle.errors import StorageError, counted
from treadle.storage.fs.files import as_path
from treadle.text import token_index
from treadle.text.failures import reading
from treadle.text.token_index import AGAIN, SUFFIX, TOKEN_SUFFIXES

_Stamp = tuple[int, int, int]


class TokenFile:
    """The sequences in a `.bin` (fairseq, Megatron) or `.mmap` (NaturalCC) file and its `.idx`.

    `path` names either file, or is their common prefix. `data[i]` is a new int64 array (float64
    if the file holds floats), and `lengths` has every sequence's length. Tokens stay on the disk
    until they are used, and worker processes map the same files.

    Megatron may store a document as several sequences, which `documents=True` joins. `modes` has
    each sequence's mode in its multimodal files, and is None for others and for joined documents.
    """

    def __init__(self, path: str | os.PathLike[str], *, documents: bool = False) -> None:
        self.path = _find_tokens(as_path("A token file's path", path))
        index_path = self.path.with_suffix(SUFFIX)
        if not index_path.exists():
            raise StorageError(
                f"{index_path} is missing, as it is when writing {self.path.name} was interrupted. "
                f"{AGAIN}"
            )
        with reading(index_path), index_path.open("rb") as file:
            index, index_stamp = token_index.read(file, index_path), _stamp(file.fileno())
        with reading(self.path), self.path.open("rb") as file:
            self._stamps = (index_stamp, _stamp(file.fileno()))
            size = os.fstat(file.fileno()).st_size
            if size != index.size:
                cause = "is cut short or belongs" if size < index.size else "belongs"
                raise StorageError(
                    f"{self.path} {cause} to another index: it has {size:,} bytes, and "
                    f"{index_path.name} describes {index.size:,}. {AGAIN}"
                )
            # An empty file cannot be mapped.
            mapped = np.memmap(file, index.dtype, "r") if size else np.empty(0, index.dtype)
        with reading(index_path):
            # A writer removes the index first, so one that is still there fits the tokens.
            if _stamp(index_path) != index_stamp:
                raise _changed(self.path)
        self.lengths: NDArray[np.integer] = index.lengths
        self.modes = index.modes
        self.dtype = index.dtype
        self._tokens = np.asarray(mapped)
        self._offsets = index.offsets
        self._wide = np.float64 if index.dtype.kind == "f" else np.int64
        self._documents = flag("documents", documents)
        if documents and index.documents is not None:
            ends = np.append(index.offsets, index.size)
            # Sequences after the last document that was ended are one more.
            bounds = np.append(index.documents[index.documents < len(self)], len(self))
            self._offsets, self.modes = ends[bounds[:-1]], None
            self.lengths = np.diff(ends[bounds]) // index.dtype.itemsize
            self.lengths.flags.writeable = False

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: SupportsIndex) -> NDArray[Any]:
        return self._stored(index).astype(self._wide)

    def _stored(self, index: SupportsIndex) -> NDArray[Any]:
        """A view of the file, from which nothing has been read."""
        place = operator.index(index)
        if not -len(self) <= place < len(self):
            raise IndexError(f"{self.path} has {counted(len(self), 'sequence')}, and no {place}.")
        start = int(self._offsets[place]) // self.dtype.itemsize
        return self._tokens[start : start + int(self.lengths[place])]

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling the arrays would copy the whole corpus into every spawned worker.
        return _reopen, (self.path, self._stamps, self._documents)

    def __repr__(self) -> str:
        return f"<TokenFile of {counted(len(self), 'sequence')} in {self.path}>"


def _reopen(path: Path, stamps: tuple[_Stamp, _Stamp], documents: bool) -> TokenFile:
    data = TokenFile(path, documents=documents)
    if data._stamps != stamps:
        raise _changed(path)
    return data


def _stamp(file: int | Path) -> _Stamp:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _changed(path: Path) -> StorageError:
    return StorageError(
        f"{path} was written again while it was in use. Let the writer finish, then start again."
    )


def _find_tokens(path: Path) -> Path:
    if path.suffix in TOKEN_SUFFIXES and path.is_file():
        return path
    # Not `with_suffix`: a prefix such as train.de-en.de has dots of its own.
    prefix = str(path).removesuffix(SUFFIX)
    candidates = [Path(prefix + suffix) for suffix in TOKEN_SUFFIXES]
    found = [candidate for candidate in candidates if candidate.is_file()]
    if len(found) > 1:
        raise StorageError(
            f"Both {found[0]} and {found[1].name} exist. Pass the one that the index describes."
        )
    if not found:
        named = path.suffix in TOKEN_SUFFIXES
        raise StorageError(
            f"There is no file {path if named else ' or '.join(map(str, candidates))}. Pass the "
            "path of a .bin or .mmap file that has its .idx beside it, or their common prefix."
        )
    return found[0]
