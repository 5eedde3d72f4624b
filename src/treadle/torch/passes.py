"""The forward and backward passes of one step."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import nn

from treadle.core.distributed import share_of
from treadle.core.seeds import Seeds
from treadle.errors import UsageError
from treadle.learners.protocol import Loss, MicroBatch, Report, Setup, Step, is_dropped, measure
from treadle.metrics.aggregation import aggregate
from treadle.metrics.metric import Metric
from treadle.metrics.reducers import Mean, Sum
from treadle.torch import gradients, sharding
from treadle.torch.buffers import Buffers, Saved
from treadle.torch.compiling import Compiled, Given
from treadle.torch.devices import to_device
from treadle.torch.diagnostics import Probe
from treadle.torch.distributed import replicas
from treadle.torch.distributed.ordered import Ordered
from treadle.torch.distributed.overlapped import Overlapped
from treadle.torch.distributed.reducer import Summing, WideSums, added, summing_dtype
from treadle.torch.precision import Precision
from treadle.torch.stock_losses import Origin, Watch

if TYPE_CHECKING:
    from treadle.torch.one_graph import OneGraph


Weight = float | torch.Tensor
Gradients = list[tuple[nn.Parameter, torch.Tensor]]


@dataclass(slots=True)
class Passed:
    """What the passes found. `weights`, one per micro-batch, and `out_of_memory` are everyone's.

    A weight that is on the device stays there if it can, and a guess stands in for it in `weights`.
    The step's true weight is then `unread_weight`.
    """

    weights: list[float]
    reports: list[Report] = field(default_factory=list)
    terms: dict[int, tuple[Any, Weight]] = field(default_factory=dict)
    """By index, the mean loss and the true weight of this process's micro-batches."""
    unread_weight: torch.Tensor | None = None
    out_of_memory: BaseException | None = None
    norm: torch.Tensor | None = None
    not_finite: torch.Tensor | None = None
    """The gradient's norm, and 1 if that is not finite or else 0, if the passes have found them."""
    needs_no_labels: bool = False
    """Whether a micro-batch of this process had no labels, and a loss all the same."""

    @property
    def weight(self) -> float:
        return math.fsum(self.weights)

    @property
    def losses(self) -> list[tuple[torch.Tensor, float]]:
        """This process's losses, each with its part of `weight`. This may wait for the device."""
        terms = [(loss, read) for loss, weight in self.terms.values() if (read := float(weight))]
        if self.unread_weight is None:
            return terms
        total = math.fsum(weight for _, weight in terms)
        return [(loss, weight * (self.weight / total)) for loss, weight in terms]


class _Forward:
    """One call of a loss function, and how the loss that it gave counts.

    `step` is None when validating. `unlabelled` says that the step has no labels elsewhere.
    """

    def __init__(
        self,
        fn: Callable[[], Any],
        micro_batch: MicroBatch,
        seeds: Seeds,
        step: Step | None,
        unlabelled: bool = False,
    ) -> None:
        self._none_elsewhere = unlabelled or (step is not None and step.count == 1)
        self._fn, self._watch, self._samples, self._step = fn, Watch(), micro_batch.samples, step
        several = step is not None and len(step.sizes) > 1
        self._part = step.sizes[micro_batch.index] if step and several else micro_batch.samples
        """Its part of the step's size, by which a summed loss is weighted."""
        self._origin: Origin | None = None
        self._divisors: dict[Origin, Any] = {}
        self.loss, self.report = measure(self._call, micro_batch, seeds, self._reducer)

    def _call(self) -> Any:
        result = self._watch.run(self._fn)
        if not isinstance(result, Loss):
            self._origin = self._watch.only_origin(result)
        elif result.weight is None:
            self._origin = self._watch.only_origin(result.value)
        return result

    def _reducer(self, value: Any) -> Metric | None:
        if (origin := self._watch.only_origin(value)) is None:
            return None
        if origin.call.reduction == "mean":
            return Mean(value, self._weight_of(value, origin))
        return Sum(value) if self._step is None else Mean(self._as_mean(value), self._part)

    def _weight_of(self, value: Any, origin: Origin) -> Any:
        """The mean's divisor. In a step without labels, a finite loss counts by its samples."""
        if origin not in self._divisors:
            self._divisors[origin] = origin.call.divisor()
        divisor = self._divisors[origin]
        if origin.as_is or not self._none_elsewhere:
            return divisor
        return divisor + (_is_finite(value) & (divisor == 0)) * self._samples

    def _as_mean(self, total: Any) -> Any:
        """A value whose mean over the step's samples is the sum of its micro-batches' totals."""
        assert self._step is not None
        if self._step.count == 1:
            return total
        if isinstance(total, torch.Tensor):
            total = total.detach().to(summing_dtype(total))
        return total * (self._step.size / self._part)

    @property
    def value(self) -> Any:
        if self.loss is None:
            raise UsageError(
                "loss_fn must return the loss: a scalar tensor, or "
                "treadle.Loss(loss, metrics={...}). It returned a dict or None."
            )
        return self.loss.value

    @property
    def summed(self) -> bool:
        return self._origin is not None and self._origin.call.reduction == "sum"

    @property
    def mean(self) -> Any:
        """The loss as something to take the weighted mean of."""
        return self._as_mean(self.value) if self.summed else self.value.detach()

    @property
    def weight(self) -> Any:
        assert self.loss is not None
        if self._origin is None:
            return self.loss.weight
        if self.summed:
            return self._part
        return self._weight_of(self.value, self._origin)

    @property
    def needs_no_labels(self) -> bool:
        """For a weight of 0: whether the script has kept the empty mean from spoiling its loss."""
        return self._origin is not None and not self._origin.as_is and bool(_is_finite(self.value))

    @property
    def safe_if_empty(self) -> bool:
        """Whether the gradient is zero, and not NaN, should the weight turn out to be 0."""
        origin = self._origin
        return origin is not None and origin.as_is and origin.call.safe_if_empty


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
    _unlabelled: bool = False

    def call(
        self, fn: Callable[[Any, Any], Any], micro_batch: MicroBatch, seeds: Seeds, device: Any
    ) -> tuple[Loss | None, Report]:
        """A forward pass of a validation."""
        forward = self._forward(fn, micro_batch, seeds, None, device)
        return forward.loss, forward.report

    def _forward(
        self,
        fn: Callable[[Any, Any], Any],
        micro_batch: MicroBatch,
        seeds: Seeds,
        step: Step | None,
        device: torch.device,
    ) -> _Forward:
        if step is not None and is_dropped(micro_batch) and not self.sharded:
            nothing = functools.partial(torch.zeros, (), device=device, requires_grad=True)
            return _Forward(nothing, micro_batch, seeds, step)
        batch = to_device(micro_batch.data, device)
        called = functools.partial(fn, self.model.for_batch(batch), batch)
        if self.precision.dtype is None:
            return _Forward(called, micro_batch, seeds, step, self._unlabelled)
        with torch.autocast(device.type, self.precision.dtype):
            return _Forward(called, micro_batch, seeds, step, self._unlabelled)

    def run(
        self, step: Step, parameters: Sequence[nn.Parameter], start: Saved, device: torch.device
    ) -> Passed:
        """`start` holds the buffers as they are now. The parameters must have no gradients."""
        processes, plain = self.setup.group.size, not (self.sharded or self.setup.exact)
        if step.count > processes or self.setup.peers or not plain:
            self.model.graphs = False
        if step.count == processes == 1 and plain:
            return self._single(step, parameters, device)
        passed = self._several(step, parameters, start, device)
        if passed.weight or passed.out_of_memory is not None:
            return passed
        if not any(self.setup.group.gather(passed.needs_no_labels)):
            return passed
        # Only now is it known that no micro-batch has a label, and their graphs are gone.
        self.buffers.restore(start)
        for parameter in parameters:
            parameter.grad = None
        self._unlabelled = True
        try:
            with aggregate(isolated=True):
                return self._several(step, parameters, start, device)
        finally:
            self._unlabelled = False

    def _several(
        self, step: Step, parameters: Sequence[nn.Parameter], start: Saved, device: torch.device
    ) -> Passed:
        processes, plain = self.setup.group.size, not (self.sharded or self.setup.exact)
        self._choose_summing(parameters)
        self._summing.begin(step.count)
        passed = Passed([0.0] * step.count)
        usage = sharding.Usage(self.model.target) if self.sharded else None
        # The step's weight is known only at its end. Until then, divide by a guess at it.
        guess = step.size * self.precision.weight_per_sample
        try:
            self._own_share(step, parameters, passed, guess, start, usage, device)
        except (MemoryError, RuntimeError) as error:
            self._note_out_of_memory(error, passed)
        self._settle_weights(passed, may_leave_unread=plain and processes == 1)
        self._join(passed, start, usage)
        if passed.out_of_memory is None and passed.weight:
            if (unread := passed.unread_weight) is not None:
                gradients.scale(parameters, torch.full_like(unread, guess) / unread)
            elif step.count > 1 and guess != passed.weight:
                gradients.scale(parameters, guess / passed.weight)
            if self.sharded:
                # FSDP has taken the mean over the processes, where the sum is wanted.
                gradients.scale([*filter(sharding.is_sharded, parameters)], processes)
        return passed

    def _single(
        self, step: Step, parameters: Sequence[nn.Parameter], device: torch.device
    ) -> Passed:
        """One micro-batch in all has nothing to be added to, or weighed against."""
        passed, micro_batch = Passed([0.0]), step.micro_batches[0]
        graph = self.one_graph if self.one_graph and self.one_graph.suits(parameters) else None
        graph = None if is_dropped(micro_batch) else graph
        try:
            if graph is None:
                forward = self._forward(self.loss_fn, micro_batch, step.seeds, step, device)
                if self.precision.scales:
                    self._scale_own(_gradients_of(parameters), 1.0)
            else:
                graph.compiled.graphs = self.model.graphs
                both = functools.partial(graph.run, to_device(micro_batch.data, device), parameters)
                forward = _Forward(both, micro_batch, step.seeds, step)
                passed.norm, passed.not_finite = graph.norm, graph.not_finite
            value, weight = forward.value, forward.weight
            passed.reports.append(forward.report)
            learnt = graph is not None or getattr(value, "requires_grad", False)
            # The gradient of a mean over nothing must not lower the loss scale.
            harmless = forward.safe_if_empty or not self.precision.scales
            if learnt and harmless and _is_beside(weight, value):
                passed.unread_weight = weight
                weight = micro_batch.samples * self.precision.weight_per_sample
            weight = passed.weights[0] = checked_weight(float(weight))
            if weight:
                passed.terms[0] = (value, weight)
                if graph is None:
                    self.precision.scaled(_differentiable(value)).backward()
        except (MemoryError, RuntimeError) as error:
            self._note_out_of_memory(error, passed)
        return passed

    def _note_out_of_memory(self, error: BaseException, passed: Passed) -> None:
        # With sharded parameters the others wait inside the pass that this one has left.
        if self.sharded or not is_out_of_memory(error):
            raise error
        # The traceback holds the activations.
        passed.out_of_memory = error.with_traceback(None)

    def _own_share(
        self,
        step: Step,
        parameters: Sequence[nn.Parameter],
        passed: Passed,
        guess: float,
        start: Saved,
        usage: sharding.Usage | None,
        device: torch.device,
    ) -> None:
        """Buffers go on from one micro-batch to the next, unless the run is exact.

        There each starts from `start`, as it would on a process of its own, and the result of the
        first that has weight is kept.
        """
        several, exact = len(step.micro_batches) + len(step.fillers) > 1, self.setup.exact
        wide = WideSums(parameters if several and not exact else [])
        kept = None
        for micro_batch in step.micro_batches:
            forward, own = self._forward_apart(micro_batch, step, parameters, device)
            loss, weight = forward.value, self._weight(forward, must_read=bool(own))
            unread = isinstance(weight, torch.Tensor)
            passed.reports.append(forward.report)
            passed.weights[micro_batch.index] = micro_batch.samples if unread else float(weight)
            if unread or weight:  # A mean over nothing is NaN, and NaN times 0 is NaN.
                _differentiable(loss)
                passed.terms[micro_batch.index] = (forward.mean, weight)
                last = micro_batch is step.micro_batches[-1]
                self._summing.before_backward(last=last and not wide.parameters)
                share = weight / guess
                factor = 1.0 if step.count == 1 else step.size / guess if forward.summed else share
                with (
                    self.probe.backward(micro_batch.index, weight, share),
                    usage.counting() if usage else nullcontext(),
                ):
                    self._backward(loss, own, factor)
            else:
                passed.needs_no_labels |= forward.needs_no_labels
                if self.sharded:
                    _keep_in_step(_differentiable(loss))
            self._summing.after_backward(micro_batch.index)
            wide.take()
            if exact and step.count > 1:
                self.buffers.check_exact(start)
            if exact and several:
                kept = self.buffers.save() if kept is None and weight else kept
                self.buffers.restore(start)
        if step.fillers:
            kept = self.buffers.save()
        for filler in step.fillers:
            with aggregate(isolated=True):
                _keep_in_step(self._forward_apart(filler, step, parameters, device)[0].value)
            wide.take()
        wide.give_back()
        if kept is not None:
            self.buffers.restore(kept)

    def _forward_apart(
        self,
        micro_batch: MicroBatch,
        step: Step,
        parameters: Sequence[nn.Parameter],
        device: torch.device,
    ) -> tuple[_Forward, Gradients]:
        """The forward pass, and the gradients that the loss function left by calling `backward`.

        It does not see the earlier micro-batches' gradients, and so cannot zero them.
        """
        earlier = _gradients_of(parameters)
        for parameter, _ in earlier:
            parameter.grad = None
        forward = self._forward(self.loss_fn, micro_batch, step.seeds, step, device)
        own = _gradients_of(parameters)
        if own and self.sharded:
            raise UsageError(
                "loss_fn calls backward, and FSDP then adds up the processes' gradients before "
                "their weights are known. Return the loss, and use torch.autograd.grad for any "
                "gradient that loss_fn needs itself."
            )
        for parameter, _ in own:
            parameter.grad = None
        for parameter, gradient in earlier:
            parameter.grad = gradient
        return forward, own

    def _weight(self, forward: _Forward, *, must_read: bool) -> Weight:
        """A micro-batch's weight, left on the device if nothing needs to know whether it is 0."""
        weight = forward.weight
        must_read |= self.precision.scales or self.setup.exact or self.sharded
        if forward.safe_if_empty and not must_read and _is_beside(weight, forward.value):
            # As precise as a Python number, so that the bits are those of a weight that was read.
            return weight.to(torch.float32 if weight.is_mps else torch.float64)
        return checked_weight(float(weight))

    def _backward(self, loss: torch.Tensor, own: Gradients, factor: Weight) -> None:
        self._scale_own(own, factor)
        for parameter, gradient in own:
            parameter.grad = gradient if parameter.grad is None else added(parameter.grad, gradient)
        if isinstance(factor, torch.Tensor):
            loss = loss * factor.to(summing_dtype(loss))
        elif factor != 1:
            loss = loss * factor
        self.precision.scaled(loss).backward()

    def _scale_own(self, own: Gradients, factor: Weight) -> None:
        """Give the gradients that a loss function made the factors that its loss gets."""
        for _, gradient in own:
            scale = self.precision.scaled(torch.ones((), device=gradient.device))
            gradient.mul_(scale * factor)

    def _settle_weights(self, passed: Passed, *, may_leave_unread: bool) -> None:
        """Add up on the device the weights that are still there, or else read them all at once."""
        unread = {i: w for i, (_, w) in passed.terms.items() if isinstance(w, torch.Tensor)}
        if not unread:
            return
        together = torch.stack([*unread.values()])
        if may_leave_unread:
            read = math.fsum(w for index, w in enumerate(passed.weights) if index not in unread)
            passed.unread_weight = together.sum() + read
        else:
            for index, weight in zip(unread, together.tolist(), strict=True):
                passed.weights[index] = weight

    def _join(self, passed: Passed, start: Saved, usage: sharding.Usage | None) -> None:
        """Finish the sum, and learn what the other processes found."""
        group = self.setup.group
        numbers, used = self._summing.send(), usage.used if usage else []
        if group.size > 1:
            failed = [float(passed.out_of_memory is not None)]
            checks = replicas.buffer_checks(self.buffers, start)
            parts = [failed, passed.weights, checks, numbers, used]
            totals = iter(group.add_up([number for part in parts for number in part]))
            failed, passed.weights, checks, numbers, used = (
                [next(totals) for _ in part] for part in parts
            )
            if failed[0] and passed.out_of_memory is None:
                passed.out_of_memory = MemoryError("on another process")
            if checks and not failed[0] and passed.weight:
                replicas.share_buffers(self.buffers, self._keeper(passed.weights), checks, group)
        if passed.out_of_memory is None:
            self._summing.finish(numbers)
        else:
            self._summing.abandon()
        if usage:
            usage.drop_unused(used)

    def _keeper(self, weights: Sequence[float]) -> int:
        """The process whose buffers all take: the first or, if exact, the first with any weight."""
        if not self.setup.exact:
            return 0
        first, size = next(i for i, weight in enumerate(weights) if weight), self.setup.group.size
        return next(rank for rank in range(size) if first in share_of(len(weights), rank, size))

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


def _gradients_of(parameters: Sequence[nn.Parameter]) -> Gradients:
    return [(p, gradient) for p in parameters if (gradient := p.grad) is not None]


def _is_finite(value: Any) -> torch.Tensor:
    return torch.as_tensor(value).detach().isfinite().all()


def _is_beside(weight: Any, loss: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(weight, torch.Tensor) and weight.device == getattr(loss, "device", None)


def _differentiable(loss: Any) -> Any:
    if not getattr(loss, "requires_grad", False):
        raise UsageError(
            "The loss has no gradient. Return the tensor that the model computed, without "
            ".item(), .detach() or no_grad, and leave the call of backward to Treadle. Check "
            "that some parameter is not frozen."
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
