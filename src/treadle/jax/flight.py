"""Work that the host has handed over and the device may not have finished."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import jax

# Enough to keep the device busy. With more, a signal would wait for them all.
_MOST_CALLS = 2


class _Flight(threading.local):
    def __init__(self) -> None:
        self.results: deque[jax.Array] = deque()
        """One of each recent call. JAX can wait for an array, and not for a device."""
        self.unsent: set[Callable[[], None]] = set()
        """Each sends some steps that are still staged on the host, and removes itself."""


own = _Flight()


def sent(result: jax.Array) -> bool:
    """Note a call. Says whether the device has had to keep up, so that the clock shows its pace."""
    own.results.append(result)
    if len(own.results) <= _MOST_CALLS:
        return False
    _wait(own.results.popleft())
    return True


def land() -> None:
    """Wait for all of this thread's steps."""
    for send in list(own.unsent):
        send()
    while own.results:
        _wait(own.results.popleft())


def is_ready(result: Any) -> bool:
    return bool(result.is_ready())


def _wait(result: jax.Array) -> None:
    # Reading the step's metrics raises this again, and knows which step it was.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        result.block_until_ready()
