"""The processes that train together."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar, cast

from treadle.errors import TreadleError, UsageError

T = TypeVar("T")


class Group:
    """A run's `size` processes, of which this one is `rank`. Alone, it is a group of one.

    Every process must make the same calls in the same order. None of them uses the device. A back
    end overrides the exchanges to join several processes.
    """

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        return [value]

    def _post(self, flags: int) -> Callable[[], int]:
        """Start to join the bits of all processes. The result is a function that waits for them."""
        return lambda: flags

    def add_up(self, numbers: list[float]) -> list[float]:
        """The sums over all processes."""
        return numbers

    def _second(self) -> "Group":
        """The same processes on a channel of their own, for another thread."""
        return self

    def _everywhere(self, fn: Callable[[], T]) -> list[T]:
        """Call `fn` on every process. If a file operation fails on one, raise its error on all."""
        outcome: tuple[Any, Exception | None]
        try:
            outcome = (fn(), None)
        except (TreadleError, OSError) as error:
            outcome = (None, error)
        outcomes: list[tuple[Any, Exception | None]] = self.gather(outcome)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def from_main(self, fn: Callable[[], T]) -> T:
        """Call `fn` on the main process, and return its result or raise its error on all."""
        result: Any = self._everywhere(lambda: None if self.rank else fn())[0]
        return cast(T, result)


def pickled(value: Any) -> bytes:
    """A value on its way to the run's other processes."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        pass  # A metric may hold a lambda, or be of a class defined inside a function.
    import cloudpickle  # It comes with the extra of each back end that has several processes.

    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"A metric cannot be sent to the other processes: {error}. Define its function or "
            "class at the top level of the script, and keep only values in it."
        ) from error


def share_of(count: int, rank: int, size: int) -> range:
    """A process's micro-batches: neighbours stay together, and the main one has the first."""
    return range(-(-rank * count // size), -(-(rank + 1) * count // size))
