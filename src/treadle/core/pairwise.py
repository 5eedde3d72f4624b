"""The fixed order in which `exact=True` adds gradients. It decides the bits of such a run.

The order is a pairwise tree over the micro-batches' indices. A process holds neighbouring
indices, so it can add whole subtrees alone, and holds at most two sums per level of the tree.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Tree(Generic[T]):
    """Sums of the largest whole subtrees among the values pushed so far, which come in order."""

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
    tree: Tree[None] = Tree(lambda left, right: None)
    for index in indices:
        tree.push(index, 1, None)
    return [(start, size) for start, size, _ in tree.nodes]
