"""The few things that Treadle asks of an object store. None of them renames or appends.

fsspec's `exists`, `isfile` and `walk` take a failure for absence, so they decide nothing here.
"""

import contextlib
import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.addresses import Address, is_plain_name
from treadle.errors import StorageError
from treadle.storage.drivers import call

# These list all under a prefix in one request, and raise if that fails.
_FLAT = {"s3", "gs"}


def read(address: Address, size: int = 0) -> bytes:
    return bytes(call("read", address, lambda fs, path: fs.cat_file(path), size))


def start_of(address: Address, count: int) -> bytes:
    return bytes(call("read", address, lambda fs, path: fs.cat_file(path, start=0, end=count)))


def download(address: Address, file: Path, size: int) -> None:
    call("download", address, lambda fs, path: fs.get_file(path, str(file)), size)


def write(address: Address, content: bytes) -> None:
    _put(address, lambda fs, path: fs.pipe_file(path, content), len(content))


def upload(file: Path, address: Address) -> None:
    _put(address, lambda fs, path: fs.put_file(str(file), path), file.stat().st_size)


def create(address: Address, content: bytes) -> bool:
    """Write `content`, which no one else would, unless the object exists. Say whether it won."""

    def held(fs: Any, path: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return bytes(fs.cat_file(path))
        return None

    def attempt(fs: Any, path: str) -> bool:
        try:
            fs.pipe_file(path, content, mode="create")
        except FileNotFoundError:
            raise
        except Exception as error:
            # Drivers report a lost race in many ways, and a lost answer may hide a won one.
            if (found := held(fs, path)) is not None:
                return found == content
            if not _is_unsupported(error):
                raise
            fs.pipe_file(path, content)
        return held(fs, path) == content

    return bool(_put(address, attempt, len(content)))


def _is_unsupported(error: Exception) -> bool:
    refused = isinstance(error, TypeError | ValueError | NotImplementedError)
    return refused or getattr(error, "errno", None) in (errno.ENOSYS, errno.ENOTSUP)


def _put(address: Address, fn: Callable[[Any, str], Any], size: int) -> Any:
    def with_folder(fs: Any, path: str) -> Any:
        try:
            return fn(fs, path)
        except FileNotFoundError:
            # Some stores have real folders. In the others this would make a mistyped bucket.
            if fs.async_impl:
                fs.info(path.lstrip("/").partition("/")[0])
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            return fn(fs, path)

    try:
        return call("write", address, with_folder, size)
    except FileNotFoundError:
        raise StorageError(
            f"Could not write {address}: its bucket does not exist. Make it, or mend the address."
        ) from None


def delete(address: Address) -> None:
    """Delete one object, if it is there."""

    def remove(fs: Any, path: str) -> None:
        try:
            fs.rm_file(path)
        except NotImplementedError:
            fs.rm(path)

    with contextlib.suppress(FileNotFoundError):
        call("delete", address, remove)


def prune(folder: Address) -> None:
    """Remove a folder that has been emptied, in a store that has real ones."""

    def remove(fs: Any, path: str) -> None:
        with contextlib.suppress(OSError, NotImplementedError):
            if not fs.async_impl and not fs.ls(path):
                fs.rmdir(path)

    call("delete", folder, remove)


def size(address: Address) -> int | None:
    """The size of the object, or None if there is none."""
    with contextlib.suppress(FileNotFoundError):
        return _size(call("read", address, lambda fs, path: fs.info(path)))
    return None


def modified(address: Address) -> float | None:
    """The Unix time of the object's last write, if it exists and the store knows."""

    def ask(fs: Any, path: str) -> float | None:
        with contextlib.suppress(FileNotFoundError, NotImplementedError):
            return float(fs.modified(path).timestamp())
        return None

    return call("read", address, ask)


def entries(folder: Address) -> dict[str, int | None]:
    """What lies directly in a folder: an object's size, or None for a folder."""
    return call("list", folder, _entries)


def tree(folder: Address, depth: int) -> dict[str, int]:
    """The sizes of the objects down to `depth` names below a folder, by their relative paths."""

    def walk(fs: Any, path: str, left: int) -> dict[str, int]:
        found = {}
        for name, size in _entries(fs, path).items():
            if size is not None:
                found[name] = size
            elif left > 1:
                below = walk(fs, f"{path}/{name}", left - 1)
                found |= {f"{name}/{rest}": each for rest, each in below.items()}
        return found

    def find(fs: Any, path: str) -> dict[str, int]:
        if not _FLAT & _protocols(fs):
            return walk(fs, path, depth)
        try:
            listed = _relative(fs.find(path, detail=True).values(), path, depth)
        except FileNotFoundError:
            return {}
        return {name: size for name, size in listed.items() if size is not None}

    return call("list", folder, find)


def abort_uploads(folder: Address, ours: Callable[[str], bool]) -> None:
    """Drop the parts of large uploads that a kill cut short. S3 hides them, and bills them."""

    def abort(fs: Any, path: str) -> None:
        if "s3" not in _protocols(fs) or not hasattr(fs, "call_s3"):
            return
        bucket, _, prefix = f"{path}/".partition("/")
        listed = fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for each in listed.get("Uploads", []):
            if each["Key"].startswith(prefix) and ours(each["Key"].removeprefix(prefix)):
                fs.abort_mpu(bucket, each["Key"], each["UploadId"])

    # It takes rights that nothing else needs.
    with contextlib.suppress(OSError):
        call("list", folder, abort)


def _protocols(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def _entries(fs: Any, path: str) -> dict[str, int | None]:
    try:
        return _relative(fs.ls(path, detail=True), path, 1)
    except (FileNotFoundError, NotADirectoryError):
        return {}


def _relative(listing: Any, path: str, depth: int) -> dict[str, int | None]:
    """A name that is not plainly inside `path` is left out, and so is a link."""
    found = {}
    prefix = f"{path}/".lstrip("/")
    for entry in listing:
        name = entry["name"].strip("/")
        parts = name.removeprefix(prefix).split("/")
        inside = name.startswith(prefix) and len(parts) <= depth and all(map(is_plain_name, parts))
        if inside and entry["type"] in ("file", "directory") and not entry.get("islink"):
            found["/".join(parts)] = _size(entry)
    return found


def _size(entry: dict[str, Any]) -> int | None:
    return int(entry["size"] or 0) if entry["type"] == "file" else None
