"""An fsspec driver as limited as an object store, and a run that is cheap to repeat."""

import os
import random
import uuid
from datetime import UTC, datetime
from pathlib import Path

import fsspec
import numpy as np

import treadle

from tests.support.models import Counter

VARIABLE = "STRICT_STORE"


class Strict(fsspec.AbstractFileSystem):
    """`strict://name`: whole objects in a folder. No rename, no append, and listings are cached.

    A test may set `before`, which is called ahead of each get, put, list and delete.
    """

    protocol = "strict"
    before = staticmethod(lambda operation, path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path).rpartition("@")[2]

    def _file(self, operation, path):
        Strict.before(operation, path)
        return Path(os.environ[VARIABLE], path)

    def ls(self, path, detail=True, **kwargs):
        if (cached := self.dircache.get(path)) is None:
            file = self._file("list", path)
            found = [file] if file.is_file() else list(file.glob("*"))
            cached = self.dircache[path] = [*filter(None, map(self._entry, found))]
        if not cached:
            raise FileNotFoundError(path)
        return cached if detail else [entry["name"] for entry in cached]

    def info(self, path, **kwargs):
        if (entry := self._entry(self._file("list", path))) is None:
            raise FileNotFoundError(path)
        return entry

    def _entry(self, file):
        name = str(file.relative_to(os.environ[VARIABLE]))
        if any(files for _, _, files in os.walk(file)):
            return {"name": name, "size": 0, "type": "directory"}
        try:
            return (
                None
                if file.is_dir()
                else {"name": name, "size": file.stat().st_size, "type": "file"}
            )
        except FileNotFoundError:
            return None

    def modified(self, path):
        return datetime.fromtimestamp(self._file("list", path).stat().st_mtime, UTC)

    def cat_file(self, path, start=None, end=None, **kwargs):
        return self._file("get", path).read_bytes()[start:end]

    def pipe_file(self, path, value, mode="overwrite", **kwargs):
        file = self._file("put", path)
        file.parent.mkdir(parents=True, exist_ok=True)
        (partial := Path(os.environ[VARIABLE]).with_name(uuid.uuid4().hex)).write_bytes(value)
        try:
            (os.link if mode == "create" else os.replace)(partial, file)
        finally:
            partial.unlink(missing_ok=True)

    def get_file(self, rpath, lpath, **kwargs):
        Path(lpath).write_bytes(self.cat_file(rpath))

    def put_file(self, lpath, rpath, **kwargs):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def rm_file(self, path):
        self._file("delete", path).unlink()

    def _open(self, path, mode="rb", **kwargs):
        raise AssertionError("Only whole objects can be read and written.")

    def mv(self, *arguments, **kwargs):
        raise AssertionError("An object store cannot rename.")


fsspec.register_implementation("strict", Strict, clobber=True)


def watch(monkeypatch):
    """The list to which each (operation, path) is added from now on."""
    seen = []
    monkeypatch.setattr(Strict, "before", staticmethod(lambda *request: seen.append(request)))
    return seen


def names(folder):
    """The objects in a folder behind `strict://`, the lease aside."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(str(path) for path in found if path.parts[0] != ".lease")


def summing(directory, **options):
    """A run with no framework, whose state is an array. Returns it and the tracked total."""
    total = Counter(np.zeros(3))

    def step(batch):
        total.value = total.value + batch.sum() * random.random()
        return {"total": total.value[0]}

    data = treadle.Batches(np.arange(12.0), batch_size=3)
    run = treadle.Run(step, data, directory=directory, **{"sinks": [], **options})
    return run, run.track("total", total)
