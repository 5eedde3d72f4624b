"""Work that the host has handed over and the device may not have finished."""

import contextlib
import threading
from collections import deque

import jax

# Enough to keep the device busy. With more, a signal would wait for them all.
_MOST_CALLS = 2


class _Flight(threading.local):
    def __init__(self) -> None:
        self.results: deque[jax.Array] = deque()
        """One of each recent call. JAX can wait for an array, and not for a device."""


_own = _Flight()


def sent(result: jax.Array) -> None:
    """Note a call, and wait for an earlier one if the host is too far ahead."""
    _own.results.append(result)
    if len(_own.results) > _MOST_CALLS:
        _wait(_own.results.popleft())


def land() -> None:
    """Wait for all of this thread's steps."""
    while _own.results:
        _wait(_own.results.popleft())


def _wait(result: jax.Array) -> None:
    # Reading the step's metrics raises this again, and knows which step it was.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        result.block_until_ready()
