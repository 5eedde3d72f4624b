"""Joining the processes that the environment describes, exchanging values with them, and leaving.

The loop's exchanges go through the key-value store of `jax.distributed`, so none waits for the
device, and a checkpoint's writer can make them on its own thread.
"""

import atexit
import contextlib
import functools
import operator
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import jax

from treadle.core.distributed import (
    Group,
    JoinedGroup,
    launched_size,
    launcher_holds_port,
    pickled,
    rank_on_shared_machine,
    rendezvous,
)
from treadle.errors import StepError, UsageError
from treadle.jax import _compat

T = TypeVar("T")

_LOOPBACK = ("127.0.0.1", "localhost")
_GRACE_SECONDS = 5
_GONE = "treadle/gone"
_POLL_MILLISECONDS = 1000

_leaving: Any = None


def setup() -> list[Any]:
    """Join the other processes, if there are any, and return this one's devices.

    Call it before anything computes with JAX. It reads `WORLD_SIZE`, `RANK`, `MASTER_ADDR` and
    `MASTER_PORT`, and detects no cluster: for that, call `jax.distributed.initialize()` first.
    """
    if launched_size() > 1 and not jax.distributed.is_initialized():
        _join()
    _leave_at_exit()
    return list(jax.local_devices())


def _join() -> None:
    rank, host, port = rendezvous("Set them for each process, or unset WORLD_SIZE to train on one.")
    address = f"{host}:{port + launcher_holds_port()}"
    # Processes that share a machine would each take all of its accelerators.
    device = None if "JAX_LOCAL_DEVICE_IDS" in os.environ else rank_on_shared_machine()
    # This service takes over SIGTERM, and would swallow one that comes outside a run's work.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address,
        launched_size(),
        rank,
        local_device_ids=None if device is None else [device],
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if host in _LOOPBACK else None,
    )


def check_group(group: Group, package: str = "treadle.jax") -> None:
    """Refuse processes that JAX does not know of, which would each train alone."""
    size = max(group.size, 1 if jax.distributed.is_initialized() else launched_size())
    if size != jax.process_count():
        raise UsageError(
            f"There are {size} processes, and JAX knows of {jax.process_count()}. Call "
            f"{package}.setup() at the top of the script, before anything computes with JAX."
        )
    _leave_at_exit()


def _leave_at_exit() -> None:
    global _leaving
    if _leaving is None and processes() is not None:
        # A process that `multiprocessing` started runs its finalizers and not `atexit`'s.
        failed = threading.Event()
        _leaving = Finalize(None, _leave, [failed], exitpriority=0)
        # It starts now, because an interpreter that is shutting down may refuse a new thread.
        threading.Thread(target=_cut_short, args=[failed], daemon=True).start()
        atexit.register(_leaving)


def _leave(failed: threading.Event) -> None:
    error = getattr(sys, "last_value", None) or sys.exception()
    if error is None or isinstance(error, SystemExit | KeyboardInterrupt):
        _say_gone("has ended")
        # The main process serves the others, so it waits here until they have ended too.
        jax.distributed.shutdown()
        return
    _say_gone(f"failed with {error!r}")
    failed.set()


def _cut_short(failed: threading.Event) -> None:
    """JAX's own exit waits minutes for the others, which may be waiting for this one's gradient."""
    failed.wait()
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def processes() -> "KeyValueGroup | None":
    """The group, if the program has joined several processes."""
    return _group_of(*_compat.distributed_client()) if jax.distributed.is_initialized() else None


@functools.lru_cache(maxsize=1)  # A group counts its rounds, so a client has only one.
def _group_of(client: Any, rank: int, size: int) -> "KeyValueGroup | None":
    return KeyValueGroup(client, rank, size, "treadle") if size > 1 else None


def _say_gone(cause: str) -> None:
    """Tell the processes that wait for this one, now or later, that they wait in vain."""
    if jax.distributed.is_initialized():
        client, rank, _ = _compat.distributed_client()
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            client.key_value_set(f"{_GONE}/{rank}", cause, allow_overwrite=True)


class KeyValueGroup(JoinedGroup):
    def __init__(self, client: Any, rank: int, size: int, name: str) -> None:
        self._client, self.rank, self.size, self._name = client, rank, size, name
        self._values = _Channel(client, rank, size, f"{name}/values")
        self._flags = _Channel(client, rank, size, f"{name}/flags")
        self._twin: KeyValueGroup | None = None

    def side_channel(self) -> Group:
        if self._twin is None:
            self._twin = KeyValueGroup(self._client, self.rank, self.size, f"{self._name}/second")
        return self._twin

    def post_flags(self, flags: int) -> Callable[[], int]:
        wait = self._flags.send(flags)
        return lambda: functools.reduce(operator.or_, wait())

    def add_up(self, numbers: list[float]) -> list[float]:
        return [sum(column) for column in zip(*self.gather(numbers), strict=True)]

    def gather(self, value: T) -> list[T]:
        return self._values.send(value)()


class _Channel:
    """Numbered rounds, in each of which every process leaves a value and reads the others'."""

    def __init__(self, client: Any, rank: int, size: int, name: str) -> None:
        self._client, self._rank, self._size, self._name = client, rank, size, name
        self._rounds = self._cleared = 0

    def send(self, value: T) -> Callable[[], list[T]]:
        """Begin a round. The function that ends it cannot be called after the next has begun."""
        client, own, number = self._client, self._rank, self._rounds
        client.key_value_set_bytes(f"{self._name}/{number}/{own}", pickled(value))
        self._rounds += 1

        def wait() -> list[T]:
            values = [
                value if rank == own else _read(client, f"{self._name}/{number}/{rank}", rank)
                for rank in range(self._size)
            ]
            # All have begun this round, so none still reads an earlier one.
            for earlier in range(self._cleared, number):
                client.key_value_delete(f"{self._name}/{earlier}/{own}")
            self._cleared = number
            return values

        return wait


def _read(client: Any, key: str, rank: int) -> Any:
    cause = None
    while True:
        try:
            # These bytes come from the run's own processes, never from a file.
            return pickle.loads(client.blocking_key_value_get_bytes(key, _POLL_MILLISECONDS))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        # One more try comes between, as it may have left its value just before it went.
        if cause is not None:
            raise StepError(f"Process {rank} {cause}. See its output.")
        cause = dict(client.key_value_dir_get(_GONE)).get(f"{_GONE}/{rank}")
