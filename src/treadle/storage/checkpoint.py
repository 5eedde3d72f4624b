"""Reading a checkpoint, after checking every byte of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle import frameworks
from treadle.errors import StorageError
from treadle.frameworks import Raw, Unread
from treadle.storage import files, manifest, shards, tensors
from treadle.storage.encoding import decode
from treadle.storage.manifest import Damaged


class StoredCheckpoint:
    """A checkpoint on disk. Making one reads its manifest only."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fields = manifest.read(path)
        self._arrays: dict[str, dict[str, Raw]] = {}

    def verify(self, sound: dict[str, Any] | None = None) -> "StoredCheckpoint":
        """Raise `Damaged`, naming the file, unless each has the recorded size and checksum.

        `sound` remembers the files that one run's checkpoints share, so that each is read once.
        """
        sound = {} if sound is None else sound
        for name, recorded in self.fields["files"].items():
            path = manifest.locate(self.path, name)
            if not path.is_file():
                raise Damaged(f"{path} is missing")
            if (size := path.stat().st_size) != recorded["size"]:
                raise Damaged(f"{path} has {size} bytes instead of {recorded['size']}")
            if sound.get(name) != recorded and files.describe(path) != recorded:
                raise Damaged(f"{path} does not match its checksum")
            if manifest.FROZEN_FILE.fullmatch(name):
                sound[name] = recorded
        return self

    def read(self, field: str, *, lazily: bool = False) -> Any:
        """A field of the manifest, with its arrays loaded or, `lazily`, left `Unread`."""
        try:
            return decode(self.fields[field], lambda reference: self._load(reference, lazily))
        except ImportError as error:
            raise StorageError(
                f"{self.path} holds arrays of a framework that is not installed: {error}."
            ) from error

    def parts(self, reference: dict[str, Any]) -> list[shards.Part]:
        """The bytes of an array that the manifest refers to, mapped and not yet read."""
        whole = [{**reference, "offset": [0] * len(reference["shape"])}]
        places = whole if reference["file"] else self.fields["shards"].get(reference["key"], [])
        dtype = reference["dtype"]
        return [(p["offset"], Raw(dtype, tuple(p["shape"]), self._bytes(p))) for p in places]

    def _load(self, reference: dict[str, Any], lazily: bool) -> Any:
        shape, dtype, kind = tuple(reference["shape"]), reference["dtype"], reference["kind"]
        return from_parts(self.parts(reference), shape, dtype, kind, lazily=lazily)

    def _bytes(self, place: dict[str, Any]) -> Any:
        file = place["file"]
        if file not in self._arrays:
            self._arrays[file] = tensors.read(manifest.locate(self.path, file))
        return self._arrays[file][place["key"]].bytes


def from_parts(
    parts: Sequence[shards.Part], shape: tuple[int, ...], dtype: str, kind: str, *, lazily: bool
) -> Any:
    """The array that these parts make up. `lazily`, one that could be sharded is left unread."""

    def read(offset: Sequence[int], size: Sequence[int]) -> Any:
        if len(parts) == 1 and parts[0][1].shape == tuple(size):
            return _as_array(parts[0][1], kind)
        return _as_array(shards.region(parts, offset, size, dtype), kind)

    unread = Unread(shape, read)
    return unread if lazily and shape and kind != "numpy" else unread.whole()


def _as_array(raw: Raw, kind: str) -> Any:
    """A framework's array, or NumPy's, that owns a copy of the bytes."""
    if kind != "numpy":
        return frameworks.named(kind).from_raw(raw)
    dtype = np.dtype(raw.dtype)
    if dtype.hasobject:
        raise StorageError("A checkpoint may not hold an array of Python objects.")
    return np.ndarray(raw.shape, dtype, raw.bytes.data).copy()
