"""The processes that train together: how they were launched, talk, and divide a step."""

import os
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from treadle.errors import TreadleError, UsageError

T = TypeVar("T")


def launched_size() -> int:
    """How many processes a launcher says there are. They need not have joined yet."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def local_rank() -> int | None:
    """This process's number on its machine, if a launcher gave it one."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def rank_on_shared_machine() -> int | None:
    """The local rank, if other processes of the launch are on this machine too."""
    shared = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1
    return int(os.environ["LOCAL_RANK"]) if shared else None


def rendezvous(advice: str) -> tuple[int, str, int]:
    """This process's rank, and the host and port to meet at. `advice` ends the error."""
    if missing := [n for n in ("RANK", "MASTER_ADDR", "MASTER_PORT") if n not in os.environ]:
        raise UsageError(f"WORLD_SIZE is set, and {' and '.join(missing)} not. {advice}")
    return int(os.environ["RANK"]), os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def launcher_holds_port() -> bool:
    """Whether torchrun's own store listens on the port that `rendezvous` gives."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


class Group:
    """A run's `size` processes, of which this one is `rank`. Alone, it is a group of one.

    Every process must make the same calls in the same order. None of them uses the device.
    """

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        return [value]

    def add_up(self, numbers: list[float]) -> list[float]:
        """The sums over all processes."""
        return numbers

    def from_main(self, fn: Callable[[], T]) -> T:
        """Call `fn` on the main process, and return its result or raise its error on all."""
        return cast(T, on_every_process(self, lambda: None if self.rank else fn())[0])


class JoinedGroup(Group, ABC):
    """Several processes. A back end defines these two methods, `gather` and `add_up`."""

    @abstractmethod
    def post_flags(self, flags: int) -> Callable[[], int]:
        """Start to OR the bits of all processes. The result is a function that waits for them."""

    @abstractmethod
    def side_channel(self) -> Group:
        """The same processes on a channel of their own, for another thread."""


def post_flags(group: Group, flags: int) -> Callable[[], int]:
    """`JoinedGroup.post_flags`, for any group."""
    return group.post_flags(flags) if isinstance(group, JoinedGroup) else lambda: flags


def side_channel(group: Group) -> Group:
    """`JoinedGroup.side_channel`, for any group."""
    return group.side_channel() if isinstance(group, JoinedGroup) else group


def on_every_process(group: Group, fn: Callable[[], T]) -> list[T]:
    """Call `fn` on every process. If a file operation fails on one, raise its error on all."""
    outcome: tuple[Any, Exception | None]
    try:
        outcome = (fn(), None)
    except (TreadleError, OSError) as error:
        outcome = (None, error)
    outcomes: list[tuple[Any, Exception | None]] = group.gather(outcome)
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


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


class PairwiseSum(Generic[T]):
    """The fixed order in which `exact=True` adds gradients. It decides the bits of such a run.

    The order is a pairwise tree over the micro-batches' indices, which are pushed in order. A
    process holds neighbouring indices, so it can add whole subtrees alone, and holds at most two
    sums per level of the tree.
    """

    def __init__(self, add: Callable[[T, T], T]) -> None:
        self._add = add
        self.nodes: list[tuple[int, int, T]] = []
        """The first index, the number of leaves, and the sum."""

    def push(self, start: int, size: int, value: T) -> None:
        while self.nodes and self.nodes[-1][1] == size and self.nodes[-1][0] % (2 * size) == 0:
            start, _, left = self.nodes.pop()
            size, value = 2 * size, self._add(left, value)
        self.nodes.append((start, size, value))

    def total(self) -> T:
        *_, value = self.nodes.pop()
        while self.nodes:
            value = self._add(self.nodes.pop()[2], value)
        return value


def subtrees(indices: range) -> list[tuple[int, int]]:
    """The (first index, leaves) of the sums that a process with these indices ends up with."""
    tree: PairwiseSum[None] = PairwiseSum(lambda left, right: None)
    for index in indices:
        tree.push(index, 1, None)
    return [(start, size) for start, size, _ in tree.nodes]
