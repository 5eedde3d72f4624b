"""Adding up a step's gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


class Summing:
    """On one process autograd does the adding. Subclasses add over processes, or in a fixed order.

    The calls in a step are `begin`, then `before_backward` and `after_backward` around each
    backward pass, then `send`, and `finish` or `abandon`.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = parameters

    def begin(self, count: int) -> None:
        """A step of `count` micro-batches, on all processes together, is about to start."""

    def before_backward(self, *, last: bool) -> None:
        """`last` says that this process has no further micro-batch."""

    def after_backward(self, index: int) -> None:
        """The micro-batch at `index` is done. It had no backward pass if its weight was 0."""

    def send(self) -> list[float]:
        """Start what is left to send. Returns numbers that are to be added over processes."""
        return []

    def finish(self, totals: Sequence[float]) -> None:
        """Leave the sum in each parameter's `grad`, given the totals of those numbers."""

    def abandon(self) -> None:
        """In place of `finish`, for a step that all processes give up."""

    def close(self) -> None:
        """Leave the parameters free of hooks."""


def summing_dtype(tensor: torch.Tensor) -> torch.dtype:
    """A sum in 16 bits stops growing once it is a few hundred times its terms."""
    return torch.float32 if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.dtype


class WideSums:
    """Holds in float32 the gradients that 16-bit parameters have had so far in a step."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = [p for p in parameters if p.requires_grad and summing_dtype(p) != p.dtype]
        self._sums: dict[nn.Parameter, torch.Tensor] = {}

    def take(self) -> None:
        for parameter in self.parameters:
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            if (held := self._sums.get(parameter)) is None:
                self._sums[parameter] = gradient.float()
            else:
                self._sums[parameter] = added(held, gradient.float())

    def give_back(self) -> None:
        while self._sums:
            parameter, total = self._sums.popitem()
            parameter.grad = total.to(parameter.dtype)


def added(total: torch.Tensor, term: torch.Tensor) -> torch.Tensor:
    """The sum, in the memory of one of the two. Either may be sparse."""
    return term.add_(total) if total.is_sparse and not term.is_sparse else total.add_(term)


def usage(dense: Sequence[bool], sparse: Sequence[bool]) -> list[float]:
    """For `send`: which parameters have a gradient here, and of which kind."""
    return [*map(float, dense), *map(float, sparse)]


def assign(
    parameters: Sequence[nn.Parameter], sums: Sequence[Any], totals: Sequence[float]
) -> None:
    """For `finish`: a parameter that no process used has no gradient, as in a plain loop."""
    count = len(parameters)
    for place, (parameter, gradient) in enumerate(zip(parameters, sums, strict=True)):
        if totals[place]:
            parameter.grad = gradient
        else:
            parameter.grad = gradient.to_sparse(1) if totals[count + place] else None
