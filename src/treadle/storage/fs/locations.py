"""Where something is stored: a path on a disk, or an fsspec address such as `s3://bucket/run`."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.errors import UsageError
from treadle.errors.redaction import names_a_credential, redacted, secrets_of, without_credentials

if TYPE_CHECKING:
    from typing_extensions import TypeIs

_ADDRESS = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]*://")
_MANGLED = re.compile(r"(s3a?|gs|gcs|az|abfss?|memory|sftp):/[^/]")
_LOCAL = re.compile(r"(file|local)://(localhost(?=/))?")
# A cache would hide what another launch has written, and a bare `dir::` repeats the path.
_LEFT_OUT = re.compile(r"(?:^|(?<=::))(simplecache|filecache|blockcache|cached|dir)(://)?::")
# The parameters that choose a version of an object, in S3 and in Google's store.
_VERSION = re.compile(r"(versionId|generation)=[^&]*")


@dataclass(frozen=True, eq=False, repr=False)
class BaseUrl:
    """An address as it was given. All that are derived from it share its connections."""

    url: str

    def scrubbed(self, text: str) -> str:
        """A driver's message, without the credentials that it may quote in pieces."""
        return redacted(text, secrets_of(self.url))


class Address(str):
    """An object or a folder in a store. `/`, `name` and `parent` work as for a path.

    Its text leaves out any credentials that it was given, so it is safe to print and to store.
    The object keeps them, and so do those derived from it.
    """

    origin: BaseUrl
    route: tuple[str, ...]
    """The way from the origin to here. Only `parent` adds a `..`."""

    def __new__(cls, origin: BaseUrl, route: tuple[str, ...] = ()) -> "Address":
        before, path, after = _around_path(without_credentials(origin.url))
        self = super().__new__(cls, before + follow(path, route) + after)
        self.origin, self.route = origin, route
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Address, (self.origin, self.route)

    def __truediv__(self, name: str) -> "Address":
        parts = tuple(name.split("/"))
        if not all(map(is_plain_name, parts)):
            raise UsageError(f"{name!r} is not a name inside {self}. Join plain names only.")
        return Address(self.origin, self.route + parts)

    @property
    def name(self) -> str:
        return _around_path(self)[1].rpartition("/")[2]

    @property
    def parent(self) -> "Address":
        if "/" not in _around_path(self)[1].lstrip("/"):
            return self
        below = self.route and self.route[-1] != ".."
        return Address(self.origin, self.route[:-1] if below else (*self.route, ".."))


Location = Path | Address


def is_remote(location: Location | None) -> "TypeIs[Address]":
    """Whether it lies in an object store. To read or write either kind, use `file_io`."""
    return isinstance(location, Address)


def as_location(name: str, value: Any) -> Location:
    """An address, or an absolute path, on which a later change of directory has no effect."""
    given = parse_location(name, value)
    return given if isinstance(given, Address) else Path(os.path.abspath(given.expanduser()))


def parse_location(name: str, value: Any) -> Location:
    """As `as_location`, but a relative path stays one. `name` is the argument's, for errors."""
    if isinstance(value, Address):
        return value
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise UsageError(f"{name} must be a path, not {value!r}.")
    if mangled := _MANGLED.match(text):
        raise UsageError(
            f"{name} starts with {mangled[1]}:/, which is what Path makes of {mangled[1]}://. "
            "Pass the address as a string."
        )
    if not _ADDRESS.match(text):
        return Path(text)
    text = _LEFT_OUT.sub("", text)
    if local := _LOCAL.match(text):
        return parse_location(name, text[local.end() :])
    if not _around_path(without_credentials(text))[1]:
        raise UsageError(f"{name} must name a bucket or a folder, as in s3://bucket/run.")
    return Address(BaseUrl(text))


def without_token(root: str, names_in: Callable[[str], Collection[str]]) -> str:
    """The path to use, given the `root` that a driver has made of an address.

    Most drivers take a query for a part of the name. A token would then be in the name of every
    object, and a renewed one would name an empty folder. `names_in` lists a folder's paths.
    """
    bare, mark, query = root.partition("?")
    if not mark or _is_url(root) or _VERSION.fullmatch(query):
        return root
    bare = bare.rstrip("/")
    parent = bare.rpartition("/")[0]
    beside = names_in(parent) if parent.strip("/") else ()
    if not names_a_credential(query):
        if root in (*beside, *names_in(root.rpartition("/")[0])):
            return root
        raise UsageError(
            "Its driver would put all that follows the `?` into the name of every object. If that "
            "is a secret, give it in the driver's settings. If it is a name, choose one with no `?`"
        )
    named = (*(() if bare in beside else beside), *names_in(bare))
    if any(each.startswith((f"{bare}?", f"{bare}/?")) for each in named):
        raise UsageError(
            f"A folder there has a token in its name, after {bare}. Move what it holds to {bare}, "
            "and run the same command again"
        )
    return bare


def _is_url(path: str) -> bool:
    """HTTP's driver keeps the whole address as its path, and sends the query along."""
    return path.startswith(("http://", "https://"))


def is_plain_name(name: str) -> bool:
    """Whether a name, which a store may have listed, stays inside its folder."""
    return name not in ("", ".", "..") and not re.search(r"[/\\\0]|::", name)


def follow(path: str, route: tuple[str, ...]) -> str:
    path, mark, query = path.partition("?") if _is_url(path) else (path, "", "")
    for part in route:
        path = path.rpartition("/")[0] if part == ".." else f"{path}/{part}" if path else part
    return path + mark + query


def _around_path(url: str) -> tuple[str, str, str]:
    """The text before the path, the path, and the rest. In a chain, the first path counts."""
    found = re.search(r"://(?!::)(.*?)/*(?=::|$)", url, re.DOTALL)
    return (url[: found.start(1)], found[1], url[found.end() :]) if found else (url, "", "")
