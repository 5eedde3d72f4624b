"""Adding gradients in the order of `treadle.core.distributed`, whatever the number of processes.

Each process adds its own subtrees, and then finishes the tree for one slice of the parameters.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from treadle.core.distributed import Group, PairwiseSum, share_of, subtrees
from treadle.torch.distributed.flat import Flat, in_buckets
from treadle.torch.distributed.reducer import Summing, assign, summing_dtype, usage

Gradients = list[torch.Tensor | None]


def _add(left: Gradients, right: Gradients) -> Gradients:
    return [
        b if a is None else a if b is None else a.add_(b) for a, b in zip(left, right, strict=True)
    ]


class Ordered(Summing):
    def __init__(self, parameters: Sequence[nn.Parameter], group: Group) -> None:
        super().__init__(parameters)
        self._group = group
        self._buckets = in_buckets(parameters, math.inf, math.inf) if group.size > 1 else []
        self._flats = [
            Flat([parameters[i] for i in places], group.size, summing_dtype(parameters[places[0]]))
            for places in self._buckets
        ]
        self.begin(0)

    def begin(self, count: int) -> None:
        self._count = count
        self._tree = PairwiseSum(_add)
        self._dense, self._sparse = [False] * len(self.parameters), [False] * len(self.parameters)

    def after_backward(self, index: int) -> None:
        leaf: Gradients = []
        for place, parameter in enumerate(self.parameters):
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None:
                (self._sparse if gradient.is_sparse else self._dense)[place] = True
                gradient = gradient.to_dense().to(summing_dtype(parameter))
            leaf.append(gradient)
        self._tree.push(index, 1, leaf)

    def send(self) -> list[float]:
        return usage(self._dense, self._sparse)

    def finish(self, totals: Sequence[float]) -> None:
        sums = self._tree.total() if self._group.size == 1 else self._over_processes()
        # A gradient that is absent counts as +0 between processes, and +0 + -0 is +0. Adding 0
        # gives zeros that one sign everywhere.
        if present := [total for total in sums if total is not None]:
            torch._foreach_add_(present, 0.0)
        pairs = zip(self.parameters, sums, strict=True)
        assign(self.parameters, [s if s is None else s.to(p.dtype) for p, s in pairs], totals)

    def abandon(self) -> None:
        self._tree.nodes.clear()

    def _over_processes(self) -> Gradients:
        size = self._group.size
        held_by = [subtrees(share_of(self._count, rank, size)) for rank in range(size)]
        own = [gradients for *_, gradients in self._tree.nodes]
        self._tree.nodes.clear()
        sums: Gradients = [None] * len(self.parameters)
        for places, flat in zip(self._buckets, self._flats, strict=True):
            slices: list[tuple[tuple[int, int], torch.Tensor]] = []
            for turn in range(max(map(len, held_by))):
                if turn < len(own):
                    flat.fill([own[turn][place] for place in places])
                    for place in places:
                        own[turn][place] = None
                senders = [turn < len(nodes) for nodes in held_by]
                nodes = [nodes[turn] for nodes in held_by if turn < len(nodes)]
                slices += zip(nodes, self._trade(flat.buffer, senders), strict=True)
            tree: PairwiseSum[torch.Tensor] = PairwiseSum(torch.Tensor.add_)
            for (start, leaves), part in sorted(slices, key=lambda pair: pair[0]):
                tree.push(start, leaves, part)
            dist.all_gather(list(flat.buffer.view(size, -1)), tree.total())
            for place, view in zip(places, flat.views, strict=True):
                sums[place] = view
        return sums

    def _trade(self, buffer: torch.Tensor, senders: list[bool]) -> torch.Tensor:
        """This process's slice of each sender's buffer, one per row."""
        size = self._group.size
        width = len(buffer) // size
        sending = width * senders[self._group.rank]
        received = buffer.new_empty(sum(senders), width)
        lengths = [width * sender for sender in senders]
        dist.all_to_all_single(
            received.view(-1), buffer[: sending * size], lengths, [sending] * size
        )
        return received
