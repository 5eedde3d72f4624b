"""Calling an fsspec driver: with a time limit, a few retries, and a clear error."""

import contextvars
import errno
import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from treadle.addresses import Address
from treadle.errors import StorageError, UsageError
from treadle.storage import connections, files

T = TypeVar("T")

_DEFAULT_SECONDS = {"timeout": 30.0, "lease": 20.0}
_BRIEF_SECONDS = 5.0
_BYTES_PER_TIMEOUT = 8 << 20
_PAUSES = (0.25, 0.5, 1, 2, 4)
_FINAL = (PermissionError, NotImplementedError, TypeError, ValueError, ImportError)

_brief = contextvars.ContextVar("brief", default=False)


def seconds(name: str) -> float:
    """A setting from the `treadle` section of fsspec's configuration."""
    given = connections.settings("treadle").get(name, _DEFAULT_SECONDS[name])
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
    pool = connections.pool(address, bulky=size > _BYTES_PER_TIMEOUT)
    deadline = time.monotonic() + patience * (1 + size / _BYTES_PER_TIMEOUT)

    def attempt() -> T:
        return pool.use(address.route, lambda fs, path: fn(_Until(deadline, fs), path))

    while True:
        try:
            return _before(deadline, attempt)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(address)) from None
        except Exception as error:
            if _is_final(error) or not pauses or time.monotonic() + pauses[0] >= deadline:
                # With no cause attached, whose text could hold credentials.
                raise _explained(action, address, error) from None
        time.sleep(pauses.pop(0))


class _Until:
    """A file system that stops at a deadline.

    A client has retries of its own. Left to them, a write that was given up could land minutes
    later, on top of what the run has stored since.
    """

    def __init__(self, deadline: float, filesystem: Any) -> None:
        self._deadline = deadline
        self._filesystem = filesystem

    def __getattr__(self, name: str) -> Any:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        found = getattr(self._filesystem, name)
        # fsspec's wrapper of a coroutine takes this argument for itself, and cancels it in time.
        wraps_coroutine = inspect.iscoroutinefunction(getattr(found, "__wrapped__", None))
        return functools.partial(found, timeout=left) if wraps_coroutine else found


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
    if results:
        return results[0]
    if errors and not isinstance(errors[0], TimeoutError):
        raise errors[0]
    raise TimeoutError("the store did not answer in time")


def _is_final(error: Exception) -> bool:
    refused = isinstance(error, _FINAL) or type(error).__name__ == "ParamValidationError"
    return refused or _lacks_credentials(error) or getattr(error, "errno", None) in files.NO_ROOM


def _lacks_credentials(error: Exception) -> bool:
    return "Credentials" in type(error).__name__


def _explained(action: str, address: Address, error: Exception) -> StorageError:
    if isinstance(error, PermissionError) or _lacks_credentials(error):
        advice = "Check the credentials, and that they may read, write, list and delete there"
    elif getattr(error, "errno", None) in files.NO_ROOM:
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
