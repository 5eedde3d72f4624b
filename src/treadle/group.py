"""The processes that train together, as the core sees them."""

from collections.abc import Callable
from typing import Any, TypeVar

from treadle.errors import TreadleError

T = TypeVar("T")


class Group:
    """A group of one. A back end overrides the exchanges to join several processes.

    Every process must make the same calls in the same order. None of them uses the device.
    """

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        return [value]

    def post(self, flags: int) -> Callable[[], int]:
        """Start to join the bits of all processes. The result is a function that waits for them."""
        return lambda: flags

    def from_main(self, fn: Callable[[], T]) -> T:
        """Call `fn` on the main process, and return its result or raise its error on all."""
        if self.size == 1:
            return fn()
        outcome: tuple[Any, TreadleError | None] = (None, None)
        if self.rank == 0:
            try:
                outcome = (fn(), None)
            except TreadleError as error:
                outcome = (None, error)
        result: T
        result, failure = self.gather(outcome)[0]
        if failure is not None:
            raise failure
        return result
