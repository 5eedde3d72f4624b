"""Reading a checkpoint. No byte is used before its file has been checked."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from treadle.core import frameworks
from treadle.core.frameworks import LazyArray, RawArray
from treadle.core.progress import made_progress
from treadle.errors import StorageError, TreadleError
from treadle.storage.checkpoint import manifest, migrations, schema, tensors, uploads
from treadle.storage.checkpoint.encoding import decode, outline
from treadle.storage.checkpoint.manifest import Damaged
from treadle.storage.checkpoint.schema import ArrayEntry, FileEntry, ShardEntry
from treadle.storage.checkpoint.snapshot import count_not_finite
from treadle.storage.checkpoint.tensors import ArrayShard
from treadle.storage.fs import file_io, files, untrusted
from treadle.storage.fs.locations import Location, is_remote

FrozenCache = dict[tuple[str, FileEntry], dict[str, RawArray]]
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

    Its `fields` are the manifest's JSON in the newest format, whichever it was written in.
    """

    def __init__(self, path: Location) -> None:
        self.path = path
        file = manifest_path(path)
        self.fields, self.header = _read_manifest(file)
        self._home = file.parent
        self._arrays: dict[str, dict[str, RawArray]] = {}
        self.verified_elsewhere = False
        """Whether other processes have checked the files that this one has not."""

    def verify(
        self, cache: FrozenCache | None = None, *, needed: Collection[str] | None = None
    ) -> "StoredCheckpoint":
        """Raise `Damaged`, naming the file, unless each has the recorded size and checksum.

        With a `cache`, a file that one run's checkpoints share is read once. In a store, checking
        is downloading, so only the files of the `needed` fields are checked before they are read.
        """
        for name in self.to_verify(needed):
            self.verify_file(name, cache)
        return self

    def to_verify(self, needed: Collection[str] | None) -> list[str]:
        """The names of the files that `verify` checks."""
        everything = needed is None or not is_remote(self.path)
        return [*(self.header.files if everything else self.files_of(needed or ()))]

    def verify_file(self, name: str, cache: FrozenCache | None = None) -> None:
        self._arrays[name] = self._verified(name, {} if cache is None else cache)

    def belongs_to(self, identity: object) -> bool:
        """False only if it is surely another run's. Not every stored run has an identity."""
        own = self.fields["launch"].get("id")
        return own is None or not isinstance(identity, str) or own == identity

    def not_finite(self) -> int:
        """How many of its trained arrays hold a NaN or an infinity."""
        if self.header.not_finite is not None:
            return self.header.not_finite
        own = filter(manifest.OWN_FILE.fullmatch, self.header.files)
        return count_not_finite({name: self._verified(name, {}) for name in own}, self.fields)

    def files_of(self, fields: Collection[str]) -> dict[str, FileEntry]:
        """The manifest's entries for the files that hold these fields' arrays."""
        references: list[dict[str, Any]] = []
        outline([self.fields[field] for field in fields], references.append)
        used = {shard.file for each in references for shard in self.header.shards_of(_entry(each))}
        return {name: entry for name, entry in self.header.files.items() if name in used}

    def read(self, field: str, *, lazily: bool = False) -> Any:
        """A field of the manifest, with its arrays loaded or, `lazily`, left `LazyArray`."""
        return self._decoded(self.fields[field], lazily)

    def read_entry(self, field: str, name: str) -> Any:
        """One entry of a field, or None. The rest may need a framework, and stays unread."""
        tree = self.fields[field]
        return self._decoded(tree.get(name), False) if isinstance(tree, dict) else None

    def _decoded(self, tree: Any, lazily: bool) -> Any:
        try:
            with self.explain_errors():
                return decode(tree, lambda reference: self._load(reference, lazily))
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

    def shards(self, reference: dict[str, Any]) -> list[ArrayShard]:
        """The bytes of an array that the manifest refers to, mapped and not yet read."""
        array = _entry(reference)
        return [self._map(shard, array.dtype) for shard in self.header.shards_of(array)]

    def _load(self, reference: dict[str, Any], lazily: bool) -> Any:
        array = _entry(reference)

        def read(offset: Sequence[int], size: Sequence[int]) -> Any:
            made_progress()
            # A process then downloads only the shards that it has a use for.
            wanted = (s for s in self.header.shards_of(array) if _overlaps(s, offset, size))
            shards = [self._map(shard, array.dtype) for shard in wanted]
            return _as_array(tensors.region(shards, offset, size, array.dtype), array.kind)

        return _read_unless_lazy(LazyArray(tuple(array.shape), read), array.kind, lazily)

    def _map(self, shard: ShardEntry, dtype: str) -> ArrayShard:
        if (name := shard.file) not in self._arrays:
            # On a disk, another process has checked the very file that this one maps.
            if self.verified_elsewhere and not is_remote(file := self._locate(name)):
                self._arrays[name] = tensors.read(file)
            else:
                self.verify_file(name)
        if (raw := tensors.pick(self._arrays[name], shard.key, dtype, shard.shape)) is None:
            raise Damaged(
                f"{self._locate(name)} has no array {shard.key!r} of {dtype} in the shape "
                f"{shard.shape}, as its manifest says"
            )
        return shard.offset, raw

    def _verified(self, name: str, cache: FrozenCache) -> dict[str, RawArray]:
        file, entry = self._locate(name), self.header.files[name]
        if (size := file_io.size(file)) is None:
            raise Damaged(f"{file} is missing")
        if size != entry.size:
            raise Damaged(f"{file} has {size} bytes instead of {entry.size}")
        if (name, entry) in cache:
            return cache[name, entry]
        try:
            with file_io.on_disk(file) as local:
                if FileEntry(*files.describe(local)) != entry:
                    raise Damaged(f"{file} does not match its checksum")
                arrays = tensors.read(local)
        except FileNotFoundError:
            raise Damaged(f"{file} is missing") from None
        except ValueError as error:
            raise Damaged(f"{file} cannot be read: {error}") from None
        if manifest.FROZEN_FILE.fullmatch(name):
            cache[name, entry] = arrays
        return arrays

    def _locate(self, name: str) -> Location:
        """Where a file lies. Reading the manifest has shown that its name is one of ours."""
        if not manifest.FROZEN_FILE.fullmatch(name):
            return file_io.plain_file(self._home / name)
        # Either `checkpoints`, or the path to this one checkpoint, may be a link.
        views = (self.path, file_io.resolve(self.path))
        found = [v.parent.parent / name for v in views if v.parent.name == manifest.CHECKPOINTS]
        if not found:
            raise Damaged(f"{name} is missing, as {self.path} was copied out of its run")
        if not is_remote(file := found[0]):
            file = file if file.is_file() else Path(found[-1])
            files.refuse_link(file.parent)
        return file_io.plain_file(file)


def _read_manifest(file: Location) -> tuple[dict[str, Any], schema.Header]:
    """The manifest's fields, once they are known to have the form that `schema` describes."""
    if (size := file_io.size(file_io.plain_file(file))) is None:
        raise Damaged(f"{file} is missing")
    too_large = size > manifest.MOST_BYTES
    content = file_io.read(file, first=_HEAD_BYTES) if too_large else file_io.read(file, size)
    if content is None:
        raise Damaged(f"{file} is missing")
    # A later format may have other limits and another checksum, so this comes first.
    if version := _VERSION.match(content[:_HEAD_BYTES]):
        migrations.refuse_newer(int(version[1]), file.parent)
    if too_large:
        raise Damaged(f"{file} is refused, as {manifest.too_large(size)}")
    try:
        fields = untrusted.loads(content)
    except ValueError as error:
        raise Damaged(f"{file} is not a whole manifest: {error}") from None
    migrations.refuse_newer(fields.get("format") if isinstance(fields, dict) else None, file.parent)
    if not manifest.is_sealed(content):
        raise Damaged(f"{file} does not match its checksum")
    try:
        fields = migrations.migrated(fields)
        return fields, manifest.check(fields)
    except schema.SchemaError as error:
        raise Damaged(f"{file} is not as Treadle writes it: {error}") from None


def from_raw(raw: RawArray, kind: str, *, lazily: bool) -> Any:
    """An array of a framework. `lazily`, one that could be sharded is left unread."""

    def read(offset: Sequence[int], size: Sequence[int]) -> Any:
        whole = [([0] * len(raw.shape), raw)]
        return _as_array(tensors.region(whole, offset, size, raw.dtype), kind)

    return _read_unless_lazy(LazyArray(raw.shape, read), kind, lazily)


def _read_unless_lazy(array: LazyArray, kind: str, lazily: bool) -> Any:
    return array if lazily and array.shape and kind != "numpy" else array.whole()


def _entry(reference: dict[str, Any]) -> ArrayEntry:
    return schema.convert(reference, ArrayEntry, "an array")


def _overlaps(shard: ShardEntry, offset: Sequence[int], size: Sequence[int]) -> bool:
    axes = zip(shard.offset, shard.shape, offset, size, strict=True)
    return all(max(a, b) < min(a + m, b + n) for a, m, b, n in axes)


def _as_array(raw: RawArray, kind: str) -> Any:
    """A framework's array, or NumPy's, that owns a copy of the bytes."""
    if kind != "numpy":
        return frameworks.named(kind).from_raw(raw)
    dtype = np.dtype(raw.dtype)
    if dtype.hasobject:
        raise StorageError("A checkpoint may not hold an array of Python objects.")
    return np.ndarray(raw.shape, dtype, raw.bytes.data).copy()
