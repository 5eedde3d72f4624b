"""The memory-mapped token files of fairseq, NaturalCC and Megatron, and their `.idx` files."""

import operator
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from treadle.core.arguments import flag
from treadle.errors import StorageError, counted
from treadle.storage.fs.files import as_path
from treadle.text.failures import reading

SUFFIX = ".idx"
TOKEN_SUFFIXES = (".bin", ".mmap")
_AGAIN = "Copy both files again from one source, or make them again."

DTYPES = {
    code: np.dtype(f"<{name}")
    for code, name in enumerate(("u1", "i1", "i2", "i4", "i8", "f8", "f8", "u2", "u4", "u8"), 1)
}
LAST_NATURALCC_CODE = 8
_MEGATRON_DTYPES = DTYPES | {7: np.dtype("<f4")}

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQ")
# Megatron follows it with the number of entries in its index of documents.
_ENTRIES = struct.Struct("<Q")
_LENGTH, _OFFSET = np.dtype("<i4"), np.dtype("<i8")
_OTHER_KINDS = {b"TNTIDX": "lazy or cached", b"HUFFIDX": "huffman", b"SEQIDX": "seq"}
# Offsets are worked out this many at a time, so that a large index needs little memory.
_CHUNK = 1 << 20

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
                f"{_AGAIN}"
            )
        with reading(index_path), index_path.open("rb") as file:
            index, index_stamp = _read_index(file, index_path), _stamp(file.fileno())
        with reading(self.path), self.path.open("rb") as file:
            self._stamps = (index_stamp, _stamp(file.fileno()))
            size = os.fstat(file.fileno()).st_size
            if size != index.size:
                cause = "is cut short or belongs" if size < index.size else "belongs"
                raise StorageError(
                    f"{self.path} {cause} to another index: it has {size:,} bytes, and "
                    f"{index_path.name} describes {index.size:,}. {_AGAIN}"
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


@dataclass(frozen=True)
class _Index:
    """`offsets` are in bytes, and `size` is that of the file of tokens.

    Only Megatron has `documents`, the sequence at which each starts, and may have `modes`.
    """

    dtype: np.dtype[Any]
    lengths: NDArray[np.int32]
    offsets: NDArray[np.int64]
    size: int
    documents: NDArray[np.int64] | None
    modes: NDArray[np.int8] | None


def is_index(start: bytes) -> bool:
    """Whether a file that starts so is an index, of this kind or another of fairseq's."""
    return start.startswith((_MAGIC, *_OTHER_KINDS))


def _read_index(file: BinaryIO, path: Path) -> _Index:
    """Map an index into memory, after checking that it is whole and agrees with itself."""
    dtype, count, entries = _read_header(file, path)
    content = np.asarray(np.memmap(file, np.uint8, "r"))
    first = _HEADER.size + (_ENTRIES.size if entries else 0)
    sizes = [first, count * _LENGTH.itemsize, count * _OFFSET.itemsize, entries * _OFFSET.itemsize]
    _, *parts, modes = np.split(content, np.cumsum(sizes))
    # A copy, because the header leaves them unaligned and batching reads all of them often.
    lengths = parts[0].view(_LENGTH).astype(np.int32)
    lengths.flags.writeable = False
    offsets, documents = parts[1].view(_OFFSET), parts[2].view(_OFFSET)
    for start, expected in _offsets(lengths, dtype):
        part = slice(start, start + _CHUNK)
        wrong = (offsets[part] != expected) | (lengths[part] < 0)
        if wrong.any():
            place = start + int(wrong.argmax())
            raise StorageError(
                f"{path} is damaged: sequence {place:,} has the length {lengths[place]:,} and "
                f"starts at byte {offsets[place]:,}, and those before it end at byte "
                f"{expected[place - start]:,}. {_AGAIN}"
            )
    falls = (documents[1:] < documents[:-1]).any()
    if entries and (documents[0] or documents[-1] > count or falls):
        raise StorageError(
            f"{path} is damaged: its documents do not start at sequences that rise from 0 to at "
            f"most {count:,}. {_AGAIN}"
        )
    return _Index(
        dtype,
        lengths,
        offsets,
        int(lengths.sum(dtype=np.int64)) * dtype.itemsize,
        documents if entries else None,
        modes.view(np.int8) if len(modes) else None,
    )


def _read_header(file: BinaryIO, path: Path) -> tuple[np.dtype[Any], int, int]:
    """The tokens' type, the number of sequences, and the entries of Megatron's document index."""
    size, header = os.fstat(file.fileno()).st_size, file.read(_HEADER.size)
    for magic, kind in _OTHER_KINDS.items():
        if header.startswith(magic):
            raise StorageError(
                f"{path} is an index of the kind {kind}. Preprocess the data again with "
                "dataset_impl set to mmap."
            )
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise StorageError(
            f"{path} is not an index of tokens: it starts with {header[: len(_MAGIC)]!r} instead "
            f"of {_MAGIC!r}. {_AGAIN}"
        )
    if len(header) < _HEADER.size:
        raise StorageError(
            f"{path} is cut short: its {size} bytes are less than a header. {_AGAIN}"
        )
    _, version, code, count = _HEADER.unpack(header)
    if version != _VERSION:
        raise StorageError(f"{path} has version {version}, and only {_VERSION} is known. {_AGAIN}")
    if code not in DTYPES:
        raise StorageError(
            f"{path} has the type code {code}, and only 1 to {len(DTYPES)} are known. {_AGAIN}"
        )
    needed = _HEADER.size + count * (_LENGTH.itemsize + _OFFSET.itemsize)
    if size == needed:
        return DTYPES[code], count, 0
    # The formats have the same magic and version, so only the size tells them apart.
    (entries,) = _ENTRIES.unpack(file.read(_ENTRIES.size).ljust(_ENTRIES.size, b"\0"))
    modes = size - needed - _ENTRIES.size - entries * _OFFSET.itemsize
    if entries and modes in (0, count):
        return _MEGATRON_DTYPES[code], count, entries
    cause = "cut short or damaged" if size < needed else "cut short, damaged or of another format"
    raise StorageError(
        f"{path} is {cause}: it has {size:,} bytes, and the {count:,} sequences that its header "
        f"counts need {needed:,}, or as Megatron writes them {size - modes:,}. {_AGAIN}"
    )


def write_index(file: BinaryIO, code: int, lengths: NDArray[np.int32]) -> None:
    file.write(_HEADER.pack(_MAGIC, _VERSION, code, len(lengths)))
    file.write(lengths.astype(_LENGTH, copy=False).data)
    for _, offsets in _offsets(lengths, DTYPES[code]):
        file.write(offsets.astype(_OFFSET, copy=False).data)


def _offsets(
    lengths: NDArray[np.int32], dtype: np.dtype[Any]
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Each chunk's first sequence, and the offsets of its sequences if they lie end to end."""
    end = 0
    for start in range(0, len(lengths), _CHUNK):
        sizes = lengths[start : start + _CHUNK].astype(np.int64) * dtype.itemsize
        ends = end + np.cumsum(sizes)
        yield start, ends - sizes
        end = int(ends[-1])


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
