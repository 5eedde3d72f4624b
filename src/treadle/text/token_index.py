"""The `.idx` file, which says where each sequence lies in the file of tokens."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from treadle.errors import StorageError

SUFFIX = ".idx"
TOKEN_SUFFIXES = (".bin", ".mmap")
AGAIN = "Copy both files again from one source, or make them again."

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


@dataclass(frozen=True)
class Index:
    """`offsets` are in bytes, and `size` is that of the file of tokens.

    Only Megatron has `documents`, the sequence at which each starts, and may have `modes`.
    """

    dtype: np.dtype[Any]
    lengths: NDArray[np.int32]
    offsets: NDArray[np.int64]
    size: int
    documents: NDArray[np.int64] | None
    modes: NDArray[np.int8] | None


def begins(start: bytes) -> bool:
    """Whether a file that starts so is an index, of this kind or another of fairseq's."""
    return start.startswith((_MAGIC, *_OTHER_KINDS))


def read(file: BinaryIO, path: Path) -> Index:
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
                f"{expected[place - start]:,}. {AGAIN}"
            )
    falls = (documents[1:] < documents[:-1]).any()
    if entries and (documents[0] or documents[-1] > count or falls):
        raise StorageError(
            f"{path} is damaged: its documents do not start at sequences that rise from 0 to at "
            f"most {count:,}. {AGAIN}"
        )
    return Index(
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
            f"of {_MAGIC!r}. {AGAIN}"
        )
    if len(header) < _HEADER.size:
        raise StorageError(f"{path} is cut short: its {size} bytes are less than a header. {AGAIN}")
    _, version, code, count = _HEADER.unpack(header)
    if version != _VERSION:
        raise StorageError(f"{path} has version {version}, and only {_VERSION} is known. {AGAIN}")
    if code not in DTYPES:
        raise StorageError(
            f"{path} has the type code {code}, and only 1 to {len(DTYPES)} are known. {AGAIN}"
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
        f"counts need {needed:,}, or as Megatron writes them {size - modes:,}. {AGAIN}"
    )


def write(file: BinaryIO, code: int, lengths: NDArray[np.int32]) -> None:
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
