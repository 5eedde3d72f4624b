"""Reading a checkpoint, after checking every byte of it."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from treadle.core import frameworks
from treadle.core.frameworks import LazyArray, RawArray
from treadle.errors import StorageError, TreadleError
from treadle.storage.checkpoint import manifest, migrations, schema, shards, tensors, uploads
from treadle.storage.checkpoint.encoding import decode, outline
from treadle.storage.checkpoint.manifest import Damaged
from treadle.storage.checkpoint.snapshot import count_not_finite
from treadle.storage.fs import file_io, files, objects, scratch, untrusted
from treadle.storage.fs.locations import Address, Location, is_remote

FrozenCache = dict[tuple[str, str], dict[str, RawArray]]
"""The arrays of frozen files that are known to be sound, by name and checksum."""

_VERSION = re.compile(rb'\s*\{\s*"format"\s*:\s*(\d{1,20})')
_HEAD_BYTES = 64
# What Python, NumPy and the frameworks raise for a value of the wrong form.
_BAD_VALUE_ERRORS = (
    ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError,
    ValueError,
)  # fmt: skip


def manifest_path(checkpoint: Location) -> Location:
    """Where the checkpoint's manifest is just now, if it has one."""
    return (uploads.home(checkpoint) if is_remote(checkpoint) else checkpoint) / manifest.NAME


class StoredCheckpoint:
    """A checkpoint on a disk or in a store. Making one reads its manifest only.

    Its `fields` are in the newest format, whichever it was written in.
    """

    def __init__(self, path: Location) -> None:
        self.path = path
        self._home: Location
        if is_remote(path):
            self._home = uploads.home(path)
            self.fields = _download_manifest(self._home)
        else:
            self._home, self.fields = path, _read_manifest(path)
        self._arrays: dict[str, dict[str, RawArray]] = {}

    def verify(
        self, shared: FrozenCache | None = None, *, needed: Collection[str] | None = None
    ) -> "StoredCheckpoint":
        """Raise `Damaged`, naming the file, unless each has the recorded size and checksum.

        With `shared`, a file that one run's checkpoints share is read once. In a store, checking
        is downloading, so only the files of the `needed` fields are checked before they are read.
        """
        everything = needed is None or isinstance(self.path, Path)
        for name in self.fields["files"] if everything else self.files_of(needed or ()):
            self._arrays[name] = self._checked(name, {} if shared is None else shared)
        return self

    def belongs_to(self, identity: object) -> bool:
        """False only if it is surely another run's. Not every stored run has an identity."""
        own = self.fields["launch"].get("id")
        return own is None or not isinstance(identity, str) or own == identity

    def not_finite(self) -> int:
        """How many of its trained arrays hold a NaN or an infinity."""
        if (count := self.fields["not_finite"]) is None:
            own = filter(manifest.OWN_FILE.fullmatch, self.fields["files"])
            count = count_not_finite({name: self._checked(name, {}) for name in own}, self.fields)
        return int(count)

    def files_of(self, fields: Collection[str]) -> dict[str, Any]:
        """The manifest's entries for the files that hold these fields' arrays."""
        references: list[dict[str, Any]] = []
        for field in fields:
            outline(self.fields[field], references.append)
        used = {place["file"] for reference in references for place in self._places(reference)}
        return {name: entry for name, entry in self.fields["files"].items() if name in used}

    def read(self, field: str, *, lazily: bool = False) -> Any:
        """A field of the manifest, with its arrays loaded or, `lazily`, left `LazyArray`."""
        try:
            with self.explain_errors():
                return decode(self.fields[field], lambda reference: self._load(reference, lazily))
        except ImportError as error:
            raise StorageError(
                f"{self.path} holds arrays of a framework that is not installed: {error}."
            ) from error

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Around the use of its values, whose form only their user knows."""
        try:
            yield
        except TreadleError:
            raise
        except _BAD_VALUE_ERRORS as error:
            raise StorageError(
                f"The state in {self.path} cannot be loaded ({type(error).__name__}: {error}). It "
                "was edited, or does not fit this program. Use another checkpoint."
            ) from error

    def parts(self, reference: dict[str, Any]) -> list[shards.ArrayShard]:
        """The bytes of an array that the manifest refers to, mapped and not yet read."""
        return [self._part(place, reference["dtype"]) for place in self._places(reference)]

    def _places(self, reference: dict[str, Any]) -> list[dict[str, Any]]:
        whole = [{**reference, "offset": [0] * len(reference["shape"])}]
        return whole if reference["file"] else self.fields["shards"].get(reference["key"], [])

    def _load(self, reference: dict[str, Any], lazily: bool) -> Any:
        shape, dtype, kind = tuple(reference["shape"]), reference["dtype"], reference["kind"]

        def parts_in(offset: Sequence[int], size: Sequence[int]) -> list[shards.ArrayShard]:
            # A process then downloads only the shards that it has a use for.
            wanted = (p for p in self._places(reference) if _overlaps(p, offset, size))
            return [self._part(place, dtype) for place in wanted]

        return _array(parts_in, shape, dtype, kind, lazily=lazily)

    def _part(self, place: dict[str, Any], dtype: str) -> shards.ArrayShard:
        name = place["file"]
        if name not in self._arrays:
            # On a disk, the main process has checked the very file that this one maps.
            file = self._locate(name)
            on_disk = isinstance(file, Path)
            self._arrays[name] = tensors.read(Path(file)) if on_disk else self._checked(name, {})
        if (raw := tensors.pick(self._arrays[name], place["key"], dtype, place["shape"])) is None:
            raise Damaged(
                f"{self._locate(name)} has no array {place['key']!r} of {dtype} in the shape "
                f"{place['shape']}, as its manifest says"
            )
        return place["offset"], raw

    def _checked(self, name: str, shared: FrozenCache) -> dict[str, RawArray]:
        file, recorded = self._locate(name), self.fields["files"][name]
        if (size := file_io.size(file)) is None:
            raise Damaged(f"{file} is missing")
        if size != recorded["size"]:
            raise Damaged(f"{file} has {size} bytes instead of {recorded['size']}")
        if (key := (name, recorded["sha256"])) in shared:
            return shared[key]
        try:
            with file_io.on_disk(file) as local:
                if files.describe(local)["sha256"] != recorded["sha256"]:
                    raise Damaged(f"{file} does not match its checksum")
                arrays = tensors.read(local)
        except FileNotFoundError:
            raise Damaged(f"{file} is missing") from None
        except ValueError as error:
            raise Damaged(f"{file} cannot be read: {error}") from None
        if manifest.FROZEN_FILE.fullmatch(name):
            shared[key] = arrays
        return arrays

    def _locate(self, name: str) -> Location:
        """Where a file lies. Reading the manifest has shown that its name is one of ours."""
        file = self._shared(name) if manifest.FROZEN_FILE.fullmatch(name) else self._home / name
        return files.plain_file(file) if isinstance(file, Path) else file

    def _shared(self, name: str) -> Location:
        # Either `checkpoints`, or the path to this one checkpoint, may be a link.
        views = [self.path, self.path.resolve()] if isinstance(self.path, Path) else [self.path]
        found = [v.parent.parent / name for v in views if v.parent.name == manifest.CHECKPOINTS]
        if not found:
            raise Damaged(f"{name} is missing, as {self.path} was copied out of its run")
        if isinstance(file := found[0], Path):
            file = file if file.is_file() else Path(found[-1])
            files.refuse_link(file.parent)
        return file


def _read_manifest(checkpoint: Path) -> dict[str, Any]:
    """The manifest's fields, once they are known to have the form that `schema` describes."""
    path = files.plain_file(checkpoint / manifest.NAME)
    try:
        with path.open("rb") as file:
            # A later format may have other limits and another checksum, so this comes first.
            if version := _VERSION.match(file.read(_HEAD_BYTES)):
                migrations.refuse_newer(int(version[1]), checkpoint)
            if (size := file.seek(0, os.SEEK_END)) > manifest.MOST_BYTES:
                raise Damaged(f"{path} is refused, as {manifest.too_large(size)}")
            file.seek(0)
            content = file.read(size)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    try:
        fields: dict[str, Any] = untrusted.loads(content)
    except ValueError as error:
        raise Damaged(f"{path} is not a whole manifest: {error}") from None
    migrations.refuse_newer(fields.get("format") if isinstance(fields, dict) else None, checkpoint)
    if not manifest.is_sealed(content):
        raise Damaged(f"{path} does not match its checksum")
    try:
        manifest.check(fields := migrations.migrated(fields))
    except schema.SchemaError as misfit:
        raise Damaged(f"{path} is not as Treadle writes it: {misfit}") from None
    return fields


def _download_manifest(folder: Address) -> dict[str, Any]:
    file = folder / manifest.NAME
    if (size := objects.size(file)) is None:
        raise Damaged(f"{file} is missing")
    if size > manifest.MOST_BYTES:
        raise Damaged(f"{file} is refused, as it is over {manifest.MOST_BYTES >> 20} MiB")
    with scratch.folder() as local:
        try:
            objects.download(file, local / manifest.NAME, size)
            return _read_manifest(local)
        except FileNotFoundError:
            raise Damaged(f"{file} is missing") from None
        except StorageError as error:
            text = str(error).replace(str(local / manifest.NAME), file)
            raise type(error)(text.replace(str(local), folder)) from None


def from_raw(raw: RawArray, kind: str, *, lazily: bool) -> Any:
    """An array of a framework. `lazily`, one that could be sharded is left unread."""
    whole = [([0] * len(raw.shape), raw)]
    return _array(lambda offset, size: whole, raw.shape, raw.dtype, kind, lazily=lazily)


def _array(
    parts_in: Callable[[Sequence[int], Sequence[int]], Sequence[shards.ArrayShard]],
    shape: tuple[int, ...],
    dtype: str,
    kind: str,
    *,
    lazily: bool,
) -> Any:
    def read(offset: Sequence[int], size: Sequence[int]) -> Any:
        parts = parts_in(offset, size)
        if len(parts) == 1 and parts[0][1].shape == tuple(size):
            return _as_array(parts[0][1], kind)
        return _as_array(shards.region(parts, offset, size, dtype), kind)

    unread = LazyArray(shape, read)
    return unread if lazily and shape and kind != "numpy" else unread.whole()


def _overlaps(place: dict[str, Any], offset: Sequence[int], size: Sequence[int]) -> bool:
    axes = zip(place["offset"], place["shape"], offset, size, strict=True)
    return all(max(a, b) < min(a + m, b + n) for a, m, b, n in axes)


def _as_array(raw: RawArray, kind: str) -> Any:
    """A framework's array, or NumPy's, that owns a copy of the bytes."""
    if kind != "numpy":
        return frameworks.named(kind).from_raw(raw)
    dtype = np.dtype(raw.dtype)
    if dtype.hasobject:
        raise StorageError("A checkpoint may not hold an array of Python objects.")
    return np.ndarray(raw.shape, dtype, raw.bytes.data).copy()
