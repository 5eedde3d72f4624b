"""One reduction per step, sent in buckets while the last backward pass still runs.

DDP does the same, but needs every process to call the model once before each backward pass. Here
a process may have no micro-batch, and a loss may call the model twice or only a part of it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from treadle.torch.distributed.flat import Flat, in_buckets
from treadle.torch.distributed.reducer import Summing, assign, usage

# DDP's sizes: a small first bucket starts the network early.
_FIRST_BYTES, _LATER_BYTES = 1 << 20, 25 << 20


class Overlapped(Summing):
    """Buckets leave in one order on every process, whenever each becomes ready there."""

    def __init__(self, parameters: Sequence[nn.Parameter], *, overlap: bool) -> None:
        # The backward pass reaches the last layers first.
        backwards = list(reversed(parameters))
        buckets = in_buckets(backwards, _FIRST_BYTES, _LATER_BYTES)
        self._flats = [Flat([backwards[place] for place in bucket]) for bucket in buckets]
        super().__init__([parameter for flat in self._flats for parameter in flat.parameters])
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._ready, number))
            for number, flat in enumerate(self._flats)
            for parameter in flat.parameters
            if overlap
        ]
        self.begin(0)

    def begin(self, count: int) -> None:
        self._listening = self._sent_too_soon = False
        self._ready_in: list[set[int]] = [set() for _ in self._flats]
        self._sent: list[Any] = []

    def before_backward(self, *, last: bool) -> None:
        self._listening = last

    def after_backward(self, index: int) -> None:
        self._listening = False

    def _ready(self, number: int, parameter: nn.Parameter) -> None:
        if not self._listening:
            return
        # Reentrant activation checkpointing can add to a gradient twice in one pass.
        self._sent_too_soon |= number < len(self._sent)
        self._ready_in[number].add(id(parameter))
        while (next_ := len(self._sent)) < len(self._flats):
            if len(self._ready_in[next_]) < len(self._flats[next_].parameters):
                break
            self._send_next()

    def _send_next(self) -> None:
        flat = self._flats[len(self._sent)]
        flat.fill([parameter.grad for parameter in flat.parameters])
        self._sent.append(dist.all_reduce(flat.buffer, async_op=True))

    def _send_rest(self) -> None:
        while len(self._sent) < len(self._flats):
            self._send_next()

    def send(self) -> list[float]:
        self._listening = False
        self._send_rest()
        gradients = [parameter.grad for parameter in self.parameters]
        dense = [g is not None and not g.is_sparse for g in gradients]
        sparse = [g is not None and g.is_sparse for g in gradients]
        return [*usage(dense, sparse), float(self._sent_too_soon)]

    def finish(self, totals: Sequence[float]) -> None:
        self._wait()
        if totals[-1]:
            # The parameters still hold this process's own gradients, which are whole by now.
            self.close()
            self._send_rest()
            self._wait()
        assign(self.parameters, [view for flat in self._flats for view in flat.views], totals)

    def abandon(self) -> None:
        self._wait()

    def _wait(self) -> None:
        for work in self._sent:
            work.wait()
        self._sent = []

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
