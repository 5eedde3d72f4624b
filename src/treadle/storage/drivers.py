"""Calling an fsspec driver: with no cache, a time limit, a few retries, and a clear error."""

import contextvars
import errno
import functools
import importlib.util
import os
import random
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

from treadle.addresses import Address, Origin, follow
from treadle.errors import StorageError, UsageError

T = TypeVar("T")

_DEFAULT_SECONDS = {"timeout": 30.0, "lease": 20.0}
_BRIEF_SECONDS = 5.0
_BYTES_PER_TIMEOUT = 8 << 20
_PAUSES = (0.25, 0.5, 1, 2, 4)
_FINAL = (PermissionError, NotImplementedError, TypeError, ValueError, ImportError)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Only these: another driver may share its package with code that is meant to draw seeded numbers.
_CLIENTS = ("s3fs.", "botocore.", "aiobotocore.", "aiohttp.", "gcsfs.", "google.auth.", "azure.")

_brief = contextvars.ContextVar("brief", default=False)


def seconds(name: str) -> float:
    """A setting from the `treadle` section of fsspec's configuration."""
    given = _fsspec().config.conf.get("treadle", {}).get(name, _DEFAULT_SECONDS[name])
    try:
        if 0 < float(given) <= 86_400:
            return float(given)
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"FSSPEC_TREADLE_{name.upper()} must be seconds, above 0 and at most a day, not {given!r}."
    )


@contextmanager
def briefly() -> Iterator[None]:
    """Inside it a call gets one short try: for what is repeated anyway, or is only a courtesy."""
    token = _brief.set(True)
    try:
        yield
    finally:
        _brief.reset(token)


def call(action: str, address: Address, fn: Callable[[Any, str], T], size: int = 0) -> T:
    """`fn(filesystem, path)`, which moves `size` bytes and is safe to repeat.

    Raises `FileNotFoundError` as the driver does, and `StorageError` for any other failure.
    """
    patience = min(seconds("timeout"), _BRIEF_SECONDS) if _brief.get() else seconds("timeout")
    pauses = [] if _brief.get() else list(_PAUSES)
    pool = _pool(address)
    deadline = time.monotonic() + patience * (1 + size / _BYTES_PER_TIMEOUT)
    while True:
        try:
            return _before(deadline, lambda: pool.use(address.route, fn))
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(address)) from None
        except Exception as error:
            if _is_final(error) or not pauses or time.monotonic() + pauses[0] >= deadline:
                # With no cause attached, whose text could hold credentials.
                raise _explained(action, address, error) from None
        time.sleep(pauses.pop(0))


def _before(deadline: float, fn: Callable[[], T]) -> T:
    """fsspec has no time limit that all drivers obey, so the call gets a thread to hang in."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(fn())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="treadle-store", daemon=True)
    thread.start()
    thread.join(max(0, deadline - time.monotonic()))
    if errors:
        raise errors[0]
    if not results:
        raise TimeoutError("the store did not answer in time")
    return results[0]


def _is_final(error: Exception) -> bool:
    refused = isinstance(error, _FINAL) or type(error).__name__ == "ParamValidationError"
    return refused or _lacks_credentials(error) or getattr(error, "errno", None) in _NO_ROOM


def _lacks_credentials(error: Exception) -> bool:
    return "Credentials" in type(error).__name__


def _explained(action: str, address: Address, error: Exception) -> StorageError:
    if isinstance(error, PermissionError) or _lacks_credentials(error):
        advice = "Check the credentials, and that they may read, write, list and delete there"
    elif getattr(error, "errno", None) in _NO_ROOM:
        advice = "Free some space in the store, or in the temporary folder (TMPDIR)"
    elif _is_final(error):
        advice = "Check the address, and fsspec's settings for it"
    else:
        advice = (
            "Check the network and the store, and run the same command again: what was saved "
            "before is intact. FSSPEC_TREADLE_TIMEOUT sets the seconds to wait"
        )
    cause = address.origin.scrubbed(f"{type(error).__name__}: {error}").rstrip(".")
    return StorageError(f"Could not {action} {address}: {cause}. {advice}.")


class _Pool:
    """One process's file systems for one origin.

    They are not from fsspec's cache, whose instances hold old listings and old settings.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._idle: list[tuple[Any, str]] = []

    def use(self, route: tuple[str, ...], fn: Callable[[Any, str], T]) -> T:
        try:
            filesystem, root = self._idle.pop()
        except IndexError:
            filesystem, root = _connect(self._url)
        # Only an asynchronous driver is sure to bear several threads at once.
        if filesystem.async_impl:
            self._idle.append((filesystem, root))
        try:
            for layer in _layers(filesystem):
                layer.invalidate_cache()
            result = fn(filesystem, follow(root, route))
        except FileNotFoundError:
            self._give_back(filesystem, root)
            raise
        # After any other failure its connection may be broken, so the next try makes a new one.
        self._give_back(filesystem, root)
        return result

    def _give_back(self, filesystem: Any, root: str) -> None:
        if not filesystem.async_impl:
            self._idle.append((filesystem, root))


# By process too: a fork must neither use its parent's connections nor close them.
_pools: "weakref.WeakKeyDictionary[Origin, dict[int, _Pool]]" = weakref.WeakKeyDictionary()


def _pool(address: Address) -> _Pool:
    own = _pools.setdefault(address.origin, {})
    if os.getpid() not in own:
        # Here, so that the time that importing takes does not count as the store's.
        for link in address.split("::"):
            _load_driver(link.partition("://")[0], address)
    return own.setdefault(os.getpid(), _Pool(address.origin.url))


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


def _connect(url: str) -> tuple[Any, str]:
    filesystem, root = _fsspec().url_to_fs(url, skip_instance_cache=True)
    if hasattr(filesystem, "dircache"):
        filesystem.dircache.use_listings_cache = False
    _keep_clients_off_the_global_generator()
    return filesystem, root.rstrip("/")


def _layers(filesystem: Any) -> Iterator[Any]:
    while isinstance(filesystem, _fsspec().AbstractFileSystem):
        yield filesystem
        filesystem = vars(filesystem).get("fs")


def _keep_clients_off_the_global_generator() -> None:
    """Clients draw the pause before a retry from `random`, which would change a step's numbers."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_CLIENTS) and getattr(module, "__dict__", {}).get("random") is random:
            vars(module)["random"] = _second_random()


@functools.cache
def _second_random() -> ModuleType:
    assert random.__spec__ is not None and random.__spec__.loader is not None
    module = importlib.util.module_from_spec(random.__spec__)
    random.__spec__.loader.exec_module(module)
    return module
