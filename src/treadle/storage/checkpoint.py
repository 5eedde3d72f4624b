"""Reading a checkpoint, after checking every byte of it."""

from pathlib import Path
from typing import Any

import numpy as np

from treadle import frameworks
from treadle.errors import StorageError
from treadle.frameworks import Raw
from treadle.storage import files, manifest, tensors
from treadle.storage.encoding import decode
from treadle.storage.manifest import Damaged


class StoredCheckpoint:
    """A checkpoint on disk. Making one reads its manifest only."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fields = manifest.read(path)
        self._arrays: dict[str, dict[str, Raw]] = {}

    def verify(self) -> "StoredCheckpoint":
        """Raise `Damaged`, naming the file, unless each has the recorded size and checksum."""
        for name, recorded in self.fields["files"].items():
            path = manifest.locate(self.path, name)
            if not path.is_file():
                raise Damaged(f"{path} is missing")
            if (size := path.stat().st_size) != recorded["size"]:
                raise Damaged(f"{path} has {size} bytes instead of {recorded['size']}")
            if files.describe(path) != recorded:
                raise Damaged(f"{path} does not match its checksum")
        return self

    def read(self, field: str) -> Any:
        """A field of the manifest, with its arrays loaded."""
        try:
            return decode(self.fields[field], self._load)
        except ImportError as error:
            raise StorageError(
                f"{self.path} holds arrays of a framework that is not installed: {error}."
            ) from error

    def _load(self, reference: dict[str, Any]) -> Any:
        file = reference["file"]
        if file not in self._arrays:
            self._arrays[file] = tensors.read(manifest.locate(self.path, file))
        stored = self._arrays[file][reference["key"]]
        raw = Raw(reference["dtype"], tuple(reference["shape"]), stored.bytes)
        return as_array(raw, reference["kind"])


def as_array(raw: Raw, kind: str) -> Any:
    """A framework's array, or NumPy's, that owns a copy of the bytes."""
    if kind != "numpy":
        return frameworks.named(kind).from_raw(raw)
    dtype = np.dtype(raw.dtype)
    if dtype.hasobject:
        raise StorageError("A checkpoint may not hold an array of Python objects.")
    return np.ndarray(raw.shape, dtype, raw.bytes.data).copy()
