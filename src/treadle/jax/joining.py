"""Joining the processes that the environment describes, and leaving them."""

import atexit
import hashlib
import os
import sys
import threading
import time
from collections.abc import Mapping
from multiprocessing.util import Finalize
from typing import Any

import jax
import numpy as np

from treadle.core.distributed import (
    Group,
    launched_size,
    launcher_holds_port,
    rank_on_shared_machine,
    rendezvous,
)
from treadle.errors import UsageError
from treadle.jax import control
from treadle.jax.state import Memory

_LOOPBACK = ("127.0.0.1", "localhost")
_GRACE_SECONDS = 5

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


def check_group(group: Group) -> None:
    """Refuse processes that JAX does not know of, which would each train alone."""
    size = max(group.size, 1 if jax.distributed.is_initialized() else launched_size())
    if size != jax.process_count():
        raise UsageError(
            f"There are {size} processes, and JAX knows of {jax.process_count()}. Call "
            "treadle.jax.setup() at the top of the script, before anything computes with JAX."
        )
    _leave_at_exit()


def from_main(memory: Memory, group: Group) -> Mapping[str, Any] | None:
    """The main process's weights, if any process has others."""
    if group.size == 1:
        return None
    named = memory.named(memory.training())
    digest = hashlib.sha256()
    for array in named.values():
        digest.update(np.asarray(array).tobytes())
    if len(set(group.gather(digest.digest()))) == 1:
        return None
    return group.from_main(lambda: {name: np.asarray(array) for name, array in named.items()})


def _leave_at_exit() -> None:
    global _leaving
    if _leaving is None and control.processes() is not None:
        # A process that `multiprocessing` started runs its finalizers and not `atexit`'s.
        failed = threading.Event()
        _leaving = Finalize(None, _leave, [failed], exitpriority=0)
        # It starts now, because an interpreter that is shutting down may refuse a new thread.
        threading.Thread(target=_cut_short, args=[failed], daemon=True).start()
        atexit.register(_leaving)


def _leave(failed: threading.Event) -> None:
    error = getattr(sys, "last_value", None) or sys.exception()
    if error is None or isinstance(error, SystemExit | KeyboardInterrupt):
        control.say_gone("has ended")
        # The main process serves the others, so it waits here until they have ended too.
        jax.distributed.shutdown()
        return
    control.say_gone(f"failed with {error!r}")
    failed.set()


def _cut_short(failed: threading.Event) -> None:
    """JAX's own exit waits minutes for the others, which may be waiting for this one's gradient."""
    failed.wait()
    time.sleep(_GRACE_SECONDS)
    os._exit(1)
