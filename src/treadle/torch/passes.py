"""The forward and backward passes of one step."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from treadle.errors import UsageError
from treadle.group import share_of
from treadle.learner import Loss, MicroBatch, Report, Setup, Step, measure
from treadle.metrics.aggregation import aggregate
from treadle.seeds import Seeds
from treadle.torch import gradients, sharding
from treadle.torch.buffers import Buffers, Saved
from treadle.torch.compiling import Compiled, Given
from treadle.torch.diagnostics import Probe
from treadle.torch.parallel import replicas
from treadle.torch.parallel.ordered import Ordered
from treadle.torch.parallel.overlapped import Overlapped
from treadle.torch.precision import Precision
from treadle.torch.summing import Summing
from treadle.torch.transfers import to_device

if TYPE_CHECKING:
    from treadle.torch.one_graph import OneGraph


@dataclass(slots=True)
class Passed:
    """What the passes found. `weights`, one per micro-batch, and `out_of_memory` are everyone's.

    A step's only weight scales nothing. If it is on the device it stays there, as `unread_weight`,
    and 1 stands in for it.
    """

    weights: list[float]
    reports: list[Report]
    losses: list[tuple[torch.Tensor, float]]
    unread_weight: torch.Tensor | None = None
    out_of_memory: BaseException | None = None
    norm: torch.Tensor | None = None
    not_finite: torch.Tensor | None = None
    """The gradient's norm, and 1 if that is not finite or else 0, if the passes have found them."""

    @property
    def weight(self) -> float:
        return math.fsum(self.weights)


@dataclass
class Passes:
    """Leaves the weighted mean of all micro-batches' gradients in the parameters."""

    model: Compiled | Given
    loss_fn: Callable[[Any, Any], Any]
    precision: Precision
    setup: Setup
    buffers: Buffers
    sharded: bool
    probe: Probe
    one_graph: "OneGraph | None" = None
    _summing: Summing = field(default_factory=lambda: Summing([]))
    _summing_for: list[int] | None = None

    def call(
        self, fn: Callable[[Any, Any], Any], micro_batch: MicroBatch, seeds: Seeds, device: Any
    ) -> tuple[Loss | None, Report]:
        batch = to_device(micro_batch.data, device)
        called = functools.partial(fn, self.model.for_batch(batch), batch)
        if self.precision.dtype is None:
            return measure(called, micro_batch, seeds)
        with torch.autocast(device.type, self.precision.dtype):
            return measure(called, micro_batch, seeds)

    def run(
        self, step: Step, parameters: Sequence[nn.Parameter], start: Saved, device: torch.device
    ) -> Passed:
        """Each micro-batch starts from the buffers in `start`, and the first one's are kept."""
        processes, plain = self.setup.group.size, not (self.sharded or self.setup.exact)
        if step.count > processes or self.setup.peers or not plain:
            self.model.graphs = False
        if step.count == processes == 1 and plain:
            return self._single(step, parameters, device)
        self._choose_summing(parameters)
        self._summing.begin(step.count)
        passed = Passed([0.0] * step.count, [], [])
        # The step's weight is known only at its end. Until then, divide by a guess at it.
        guess = step.size * self.precision.weight_per_sample
        try:
            self._own_share(step, passed, guess, start, device)
        except (MemoryError, RuntimeError) as error:
            self._note_out_of_memory(error, passed)
        self._join(passed)
        if passed.out_of_memory is None and passed.weight:
            factor = 1 if step.count == 1 else guess / passed.weight
            if factor != 1:
                gradients.scale(parameters, factor)
            if self.sharded:
                # FSDP has taken the mean over the processes, where the sum is wanted.
                gradients.scale([*filter(sharding.is_sharded, parameters)], self.setup.group.size)
        return passed

    def _single(
        self, step: Step, parameters: Sequence[nn.Parameter], device: torch.device
    ) -> Passed:
        """One micro-batch in all has nothing to be added to, or weighed against."""
        passed, micro_batch = Passed([0.0], [], []), step.micro_batches[0]
        graph = self.one_graph if self.one_graph and self.one_graph.suits(parameters) else None
        try:
            if graph is None:
                loss, report = self._forward(micro_batch, step.seeds, device)
            else:
                loss, report = self._both(micro_batch, step.seeds, parameters, device)
                passed.norm, passed.not_finite = graph.norm, graph.not_finite
            value, weight = loss.value, loss.weight
            passed.reports.append(report)
            if isinstance(weight, torch.Tensor) and self._may_leave_unread(weight, value, graph):
                passed.unread_weight, weight = weight, 1.0
            weight = passed.weights[0] = checked_weight(float(weight))
            if weight:
                passed.losses.append((value, weight))
                if graph is None:
                    self.precision.scaled(_differentiable(value)).backward()
        except (MemoryError, RuntimeError) as error:
            self._note_out_of_memory(error, passed)
        return passed

    def _both(
        self, micro_batch: MicroBatch, seeds: Seeds, parameters: Any, device: torch.device
    ) -> tuple[Loss, Report]:
        """The forward pass and the backward pass, in one call."""
        assert self.one_graph is not None
        self.one_graph.compiled.graphs = self.model.graphs
        batch = to_device(micro_batch.data, device)
        called = functools.partial(self.one_graph.run, batch, parameters)
        loss, report = measure(called, micro_batch, seeds)
        assert loss is not None
        return loss, report

    def _may_leave_unread(self, weight: torch.Tensor, loss: Any, graph: "OneGraph | None") -> bool:
        # The gradient of a mean over nothing must not lower the loss scale.
        learnt = graph is not None or getattr(loss, "requires_grad", False)
        return learnt and weight.device == loss.device and not self.precision.scales

    def _note_out_of_memory(self, error: BaseException, passed: Passed) -> None:
        # With sharded parameters the others wait inside the pass that this one has left.
        if self.sharded or not is_out_of_memory(error):
            raise error
        # The traceback holds the activations.
        passed.out_of_memory = error.with_traceback(None)

    def _own_share(
        self, step: Step, passed: Passed, guess: float, start: Saved, device: torch.device
    ) -> None:
        first = None
        several = len(step.micro_batches) + len(step.fillers) > 1
        for micro_batch in step.micro_batches:
            measured, report = self._forward(micro_batch, step.seeds, device)
            loss, weight = measured.value, checked_weight(float(measured.weight))
            if weight or self.sharded:
                _differentiable(loss)
            passed.reports.append(report)
            passed.weights[micro_batch.index] = weight
            if weight:  # A mean over nothing is NaN, and NaN times 0 is NaN.
                passed.losses.append((loss.detach(), weight))
                self._summing.before_backward(last=micro_batch is step.micro_batches[-1])
                share = loss if step.count == 1 else loss * (weight / guess)
                with self.probe.backward(micro_batch.index, weight / guess):
                    self.precision.scaled(share).backward()
            elif self.sharded:
                _keep_in_step(loss)
            self._summing.after_backward(micro_batch.index)
            if several:
                first = self.buffers.save() if first is None and weight else first
                self.buffers.restore(start)
        for filler in step.fillers:
            with aggregate(isolated=True):
                _keep_in_step(self._forward(filler, step.seeds, device)[0].value)
            self.buffers.restore(start)
        if first is not None:
            self.buffers.restore(first)

    def _join(self, passed: Passed) -> None:
        """Finish the sum, and learn what the other processes found."""
        group, count = self.setup.group, len(passed.weights)
        numbers = self._summing.send()
        if group.size > 1:
            sizes = replicas.size_checks(self.buffers)
            failed = float(passed.out_of_memory is not None)
            failures, *totals = group.add_up([failed, *passed.weights, *sizes, *numbers])
            passed.weights, totals = totals[:count], totals[count:]
            sizes, numbers = totals[: len(sizes)], totals[len(sizes) :]
            if failures and passed.out_of_memory is None:
                passed.out_of_memory = MemoryError("on another process")
            if sizes and not failures and passed.weight:
                first = next(index for index, weight in enumerate(passed.weights) if weight)
                owner = next(
                    r for r in range(group.size) if first in share_of(count, r, group.size)
                )
                replicas.share_buffers(self.buffers, owner, sizes, group)
        if passed.out_of_memory is None:
            self._summing.finish(numbers)
        else:
            self._summing.abandon()

    def _choose_summing(self, parameters: Sequence[nn.Parameter]) -> None:
        group = self.setup.group
        if group.size == 1 and not self.setup.exact:
            return
        whole = [p for p in parameters if p.requires_grad and not sharding.is_sharded(p)]
        if (identities := list(map(id, whole))) != self._summing_for:
            self.close()
            # FSDP's own collectives could come in another order among ours on each process.
            self._summing = (
                Ordered(whole, group)
                if self.setup.exact
                else Overlapped(whole, overlap=not self.sharded)
            )
            self._summing_for = identities

    def close(self) -> None:
        self._summing.close()
        self._summing, self._summing_for = Summing([]), None

    def _forward(
        self, micro_batch: MicroBatch, seeds: Seeds, device: torch.device
    ) -> tuple[Loss, Report]:
        loss, report = self.call(self.loss_fn, micro_batch, seeds, device)
        if loss is None:
            raise UsageError(
                "loss_fn must return the loss: a scalar tensor, or "
                "treadle.Loss(loss, metrics={...}). It returned a dict or None."
            )
        return loss, report


def _differentiable(loss: Any) -> Any:
    if not getattr(loss, "requires_grad", False):
        raise UsageError(
            "The loss has no gradient. Return the tensor that the model computed, without "
            ".item(), .detach() or no_grad, and check that some parameter is not frozen."
        )
    return loss


def checked_weight(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise UsageError(f"The loss's weight must be a count, 0 or more, not {weight}.")
    return weight


def _keep_in_step(loss: torch.Tensor) -> None:
    with sharding.adding_nothing(loss):
        loss.backward()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # The CPU and MPS allocators raise a plain RuntimeError.
    return any(text in str(error) for text in ("can't allocate memory", "out of memory"))
