"""The loop's exchanges between processes.

They go through the key-value store of `jax.distributed`, so none waits for the device, and a
checkpoint's writer can make them on its own thread.
"""

import contextlib
import functools
import operator
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax._src.distributed import global_state

from treadle.core.distributed import Group, JoinedGroup, pickled
from treadle.errors import StepError

T = TypeVar("T")

_GONE = "treadle/gone"
_PATIENCE_MILLISECONDS = 1000

_current: tuple[Any, "Processes"] | None = None


def processes() -> "Processes | None":
    """The group, if the program has joined several processes."""
    global _current
    if global_state.client is None or global_state.num_processes == 1:
        return None
    if _current is None or _current[0] is not global_state.client:
        _current = (global_state.client, Processes("treadle"))
    return _current[1]


def say_gone(cause: str) -> None:
    """Tell the processes that wait for this one, now or later, that they wait in vain."""
    if global_state.client is not None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            key = f"{_GONE}/{global_state.process_id}"
            global_state.client.key_value_set(key, cause, allow_overwrite=True)


class Processes(JoinedGroup):
    def __init__(self, name: str) -> None:
        self.rank, self.size = global_state.process_id, global_state.num_processes
        self._name = name
        self._values, self._flags = _Channel(f"{name}/values"), _Channel(f"{name}/flags")
        self._twin: Processes | None = None

    def side_channel(self) -> Group:
        if self._twin is None:
            self._twin = Processes(f"{self._name}/second")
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

    def __init__(self, name: str) -> None:
        self._name = name
        self._rounds = self._cleared = 0

    def send(self, value: T) -> Callable[[], list[T]]:
        """Begin a round. The function that ends it cannot be called after the next has begun."""
        client: Any = global_state.client
        own, number = global_state.process_id, self._rounds
        client.key_value_set_bytes(f"{self._name}/{number}/{own}", pickled(value))
        self._rounds += 1

        def wait() -> list[T]:
            values = [
                value if rank == own else _read(client, f"{self._name}/{number}/{rank}", rank)
                for rank in range(global_state.num_processes)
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
            return pickle.loads(client.blocking_key_value_get_bytes(key, _PATIENCE_MILLISECONDS))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        # One more try comes between, as it may have left its value just before it went.
        if cause is not None:
            raise StepError(f"Process {rank} {cause}. See its output.")
        cause = dict(client.key_value_dir_get(_GONE)).get(f"{_GONE}/{rank}")
