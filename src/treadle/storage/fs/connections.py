"""A process's fsspec file systems: with no cache, and drawing no number from a step's generator."""

import contextlib
import functools
import importlib.util
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar, cast

from treadle.errors import UsageError
from treadle.storage.fs.locations import Address, BaseUrl, follow, without_token

T = TypeVar("T")

# Only these: another driver may share its package with code that is meant to draw seeded numbers.
_CLIENTS = (
    *("s3fs.", "botocore.", "aiobotocore.", "aiohttp.", "adlfs.", "azure.", "gcsfs."),
    *("google.api_core.", "google.auth.", "google.cloud.storage.", "google.resumable_media."),
)


class ConnectionPool:
    """One process's file systems for one origin.

    They are not from fsspec's cache, whose instances hold old listings and old settings.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._idle: list[tuple[Any, str]] = []
        self._shared: tuple[Any, str] | None = None
        self._connected = False

    def use(self, route: tuple[str, ...], fn: Callable[[Any, str], T]) -> T:
        connection = filesystem, root = self._take()
        try:
            for layer in _layers(filesystem):
                layer.invalidate_cache()
            result = fn(filesystem, follow(root, route))
        except FileNotFoundError:
            self._give_back(connection)
            raise
        except Exception:
            # The connections may be broken, or hold credentials that have since been renewed.
            self._shared, self._idle = None, []
            raise
        self._give_back(connection)
        return result

    def _take(self) -> tuple[Any, str]:
        with contextlib.suppress(IndexError):
            return self._shared or self._idle.pop()
        try:
            connection = _connect(self._url)
        except (FileNotFoundError, ValueError) as error:
            if not self._connected:
                raise
            # A file of credentials may be missing or half written while it is being renewed.
            raise PermissionError(f"{type(error).__name__}: {error}") from None
        self._connected = True
        # Only an asynchronous driver is sure to bear several threads at once.
        if connection[0].async_impl:
            self._shared = connection
        return connection

    def _give_back(self, connection: tuple[Any, str]) -> None:
        if not connection[0].async_impl:
            self._idle.append(connection)


# By process too: a fork must neither use its parent's connections nor close them.
_pools: "weakref.WeakKeyDictionary[BaseUrl, dict[tuple[int, bool], ConnectionPool]]"
_pools = weakref.WeakKeyDictionary()


def pool(address: Address, *, bulky: bool) -> ConnectionPool:
    """The parts of a `bulky` transfer can fill all its connections, so the lease has others."""
    own, key = _pools.setdefault(address.origin, {}), (os.getpid(), bulky)
    if key not in own:
        # Here, so that the time that importing takes does not count as the store's.
        for link in address.split("::"):
            _load_driver(link.partition("://")[0], address)
    return own.setdefault(key, ConnectionPool(address.origin.url))


def settings(section: str) -> Any:
    """A section of fsspec's configuration."""
    return _fsspec().config.conf.get(section, {})


def _load_driver(protocol: str, address: Address) -> None:
    try:
        _fsspec().get_filesystem_class(protocol)
    except ImportError as error:
        advice = "Install Treadle's `s3` extra" if protocol in ("s3", "s3a") else str(error)
        raise UsageError(f"{address} needs a driver for {protocol}://. {advice}.") from None
    except ValueError:
        raise UsageError(
            f"fsspec knows no {protocol}://, as in {address}. Check the spelling, or install or "
            "register its driver."
        ) from None


def _fsspec() -> Any:
    import fsspec  # A run on a disk never needs it.

    return fsspec


_in_files: dict[str, dict[str, Any]] = {}


def _read_settings_again() -> None:
    """fsspec reads its files once, and a token in them may be renewed.

    A value that a variable or the script has put in place of a file's stays.
    """
    config = _fsspec().config
    now: dict[str, dict[str, Any]] = {}
    config.set_conf_files(config.conf_dir, now)
    for section, values in now.items():
        current, before = config.conf.setdefault(section, {}), _in_files.get(section, {})
        current.update({k: v for k, v in values.items() if current.get(k) == before.get(k)})
    _in_files.update(now)


def _connect(url: str) -> tuple[Any, str]:
    _read_settings_again()
    filesystem, root = _fsspec().url_to_fs(url, skip_instance_cache=True)
    if hasattr(filesystem, "dircache"):
        filesystem.dircache.use_listings_cache = False
    _keep_clients_off_the_global_generator()
    return filesystem, without_token(root.rstrip("/"), functools.partial(_paths_in, filesystem))


def _paths_in(filesystem: Any, folder: str) -> list[str]:
    try:
        return [path.rstrip("/") for path in filesystem.ls(folder, detail=False)]
    except (FileNotFoundError, PermissionError):
        return []  # The credentials may be good for the run's own folder only.


def _layers(filesystem: Any) -> Iterator[Any]:
    while isinstance(filesystem, _fsspec().AbstractFileSystem):
        yield filesystem
        filesystem = vars(filesystem).get("fs")


def _keep_clients_off_the_global_generator() -> None:
    """Clients draw the pause before a retry from `random`, which would change a step's numbers."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_CLIENTS) and getattr(module, "__dict__", {}).get("random") is random:
            second = vars(module)["random"] = _second_random()
            # botocore's standard retries hold the function itself, as an argument's default.
            for kind in [each for each in vars(module).values() if isinstance(each, type)]:
                if defaults := getattr(init := vars(kind).get("__init__"), "__defaults__", None):
                    own = (second.random if each is random.random else each for each in defaults)
                    cast(Any, init).__defaults__ = tuple(own)


@functools.cache
def _second_random() -> ModuleType:
    assert random.__spec__ is not None and random.__spec__.loader is not None
    module = importlib.util.module_from_spec(random.__spec__)
    random.__spec__.loader.exec_module(module)
    return module
