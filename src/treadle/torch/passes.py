"""The forward and backward passes of one step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from treadle.errors import UsageError
from treadle.learner import Loss, MicroBatch, Report, Step, measure
from treadle.seeds import Seeds
from treadle.torch import gradients
from treadle.torch.buffers import Buffers, Saved
from treadle.torch.devices import to_device
from treadle.torch.precision import Precision


@dataclass
class Passed:
    """What the passes found. `weight` and `out_of_memory` are of the whole step."""

    reports: list[Report] = field(default_factory=list)
    losses: list[tuple[torch.Tensor, float]] = field(default_factory=list)
    weight: float = 0.0
    out_of_memory: BaseException | None = None


@dataclass
class Passes:
    """Leaves the weighted mean of the micro-batches' gradients in the parameters."""

    model: Any
    loss_fn: Callable[[Any, Any], Any]
    precision: Precision

    def call(
        self, fn: Callable[[Any, Any], Any], micro_batch: MicroBatch, seeds: Seeds, device: Any
    ) -> tuple[Loss | None, Report]:
        batch = to_device(micro_batch.data, device)
        with self.precision.autocast(device):
            return measure(lambda: fn(self.model, batch), micro_batch, seeds)

    def run(
        self,
        step: Step,
        parameters: Sequence[nn.Parameter],
        buffers: Buffers,
        start: Saved,
        device: torch.device,
    ) -> Passed:
        """Each micro-batch starts from the buffers in `start`, and the first one's are kept."""
        passed, first = Passed(), None
        # The step's weight is known only at its end. Until then, divide by a guess at it.
        guess = step.size * self.precision.weight_per_sample
        for micro_batch in step.micro_batches:
            try:
                loss, weight = self._forward(micro_batch, step.seeds, device, passed)
                if weight:  # A mean over nothing is NaN, and NaN times 0 is NaN.
                    share = loss if step.count == 1 else loss * (weight / guess)
                    self.precision.scaled(share).backward()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                # The traceback holds the activations.
                passed.out_of_memory = error.with_traceback(None)
                return passed
            if step.count > 1:
                first = buffers.save() if first is None and weight else first
                buffers.restore(start)
        if first is not None:
            buffers.restore(first)
        if step.count > 1 and passed.weight not in (0, guess):
            gradients.scale(parameters, guess / passed.weight)
        return passed

    def _forward(
        self, micro_batch: MicroBatch, seeds: Seeds, device: torch.device, passed: Passed
    ) -> tuple[torch.Tensor, float]:
        loss, report = self.call(self.loss_fn, micro_batch, seeds, device)
        if loss is None:
            raise UsageError(
                "loss_fn must return the loss: a scalar tensor, or "
                "treadle.Loss(loss, metrics={...}). It returned a dict or None."
            )
        weight = float(loss.weight)
        if not 0 <= weight < math.inf:
            raise UsageError(f"The loss's weight must be a count, 0 or more, not {weight}.")
        if weight and not getattr(loss.value, "requires_grad", False):
            raise UsageError(
                "The loss has no gradient. Return the tensor that the model computed, without "
                ".item(), .detach() or no_grad, and check that some parameter is not frozen."
            )
        passed.reports.append(report)
        passed.weight += weight
        if weight:
            passed.losses.append((loss.value.detach(), weight))
        return loss.value, weight


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # The CPU and MPS allocators raise a plain RuntimeError.
    return any(text in str(error) for text in ("can't allocate memory", "out of memory"))
