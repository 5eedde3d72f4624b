"""Making a step's gradient ready for the optimizer, and deciding whether the step is taken."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from treadle.errors import StepError, UsageError
from treadle.learners.checks import not_finite
from treadle.metrics.accumulator import NamedMetrics
from treadle.metrics.reducers import Last, Mean, uncopied_mean
from treadle.torch import gradients
from treadle.torch.diagnostics import Probe
from treadle.torch.optimizers import Optimizers
from treadle.torch.passes import Passed, checked_weight
from treadle.torch.precision import Precision
from treadle.torch.sharding import local


@dataclass
class Judge:
    """Unscales, measures and clips the gradient, and adds what it finds to a step's metrics."""

    optimizers: Optimizers
    precision: Precision
    probe: Probe
    clip_norm: float | None
    clip_value: float | None
    skip: Sequence[str]
    sharded: bool

    def __post_init__(self) -> None:
        # Overflow is how loss scaling finds its level, so under fp16 it is never an error.
        self._skips_nonfinite = "nonfinite" in self.skip or self.precision.scales
        self.searches = any(isinstance(each, torch.optim.LBFGS) for each in self.optimizers.all)
        """Whether an optimizer compares losses and gradients at several points."""
        for name in ("clip_norm", "clip_value") if self.searches else ():
            if getattr(self, name) is not None:
                raise UsageError(
                    f"LBFGS cannot be used with {name}: a clipped gradient no longer fits the "
                    f"loss, and it diverges. Leave out {name}. To keep its steps safe, write "
                    "LBFGS(..., line_search_fn='strong_wolfe')."
                )

    def skips(
        self,
        passed: Passed,
        parameters: list[nn.Parameter],
        metrics: NamedMetrics,
        *,
        may_defer: bool,
    ) -> bool | torch.Tensor:
        """Whether to skip the step. If it is deferred, that is a 0 or a 1 on the device."""
        if passed.out_of_memory is not None:
            return self._out_of_memory(passed.out_of_memory, parameters)
        if not passed.weight:
            return True
        held = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        if not held:
            raise UsageError("The loss depends on none of the optimizer's parameters. Check both.")
        if self.precision.scales:
            metrics["loss_scale"] = Last(self.precision.unscale(parameters, held[0].device))
        if (norm := passed.norm) is None:
            # A norm that clips must have the bits of a plain loop's.
            at_once = self.optimizers.small and self.clip_norm is None
            norm = gradients.norm_of(held, sharded=self.sharded, at_once=at_once)
        if may_defer and self._can_defer(norm):
            return self._on_device(norm, passed, parameters, metrics)
        return self._on_host(norm, held, passed, parameters, metrics)

    def _out_of_memory(self, error: BaseException, parameters: list[nn.Parameter]) -> bool:
        for parameter in parameters:
            parameter.grad = None
        if "out_of_memory" in self.skip:
            return True
        raise StepError(
            f"It ran out of memory ({error}). Make the micro-batches smaller, "
            "or add 'out_of_memory' to skip=."
        ) from error

    def _can_defer(self, norm: torch.Tensor) -> bool:
        # In fp16, ordinary gradients can have a norm that overflows.
        if self.sharded or self.probe.active or norm.dtype is torch.float16:
            return False
        return self._skips_nonfinite and self.optimizers.can_skip_on_device()

    def _on_device(
        self,
        norm: torch.Tensor,
        passed: Passed,
        parameters: list[nn.Parameter],
        metrics: NamedMetrics,
    ) -> torch.Tensor:
        metrics["grad_norm"] = uncopied_mean(norm, 1)
        if self.clip_norm is not None:
            metrics["clipped"] = uncopied_mean((norm > self.clip_norm) * 100.0, 1)
            gradients.clip(parameters, self.clip_norm, norm)
        self._clip_values(parameters)
        if (weight := passed.unread_weight) is None and passed.not_finite is not None:
            return passed.not_finite
        # A logarithm is finite only for a weight above 0, and x - x is 0 only for a finite x.
        tested = norm if weight is None else norm + weight.float().log()
        return (tested - tested).nan_to_num_(1.0).float()

    def _on_host(
        self,
        norm: torch.Tensor,
        held: list[torch.Tensor],
        passed: Passed,
        parameters: list[nn.Parameter],
        metrics: NamedMetrics,
    ) -> bool:
        if passed.unread_weight is None:
            value = norm.item()
        else:
            value, weight = torch.stack([norm, passed.unread_weight.float()]).tolist()
            if not checked_weight(weight):
                return True
        if not math.isfinite(value) and not self.sharded:
            norm = gradients.wide_norm_of(held)
            value = norm.item()
        metrics["grad_norm"] = Mean(value, 1)
        if not math.isfinite(value):
            if self._skips_nonfinite:
                return True
            raise not_finite()
        self.probe.before_update(passed.weights)
        if self.clip_norm is not None:
            metrics["clipped"] = Mean(100.0 if value > self.clip_norm else 0.0, 1)
            # Well under the limit, the factor is exactly 1 in any precision.
            if value + 1e-6 > 0.95 * self.clip_norm:
                gradients.clip(parameters, self.clip_norm, norm)
        self._clip_values(parameters)
        return False

    def _clip_values(self, parameters: list[nn.Parameter]) -> None:
        if (limit := self.clip_value) is None:
            return
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    parameter.grad = gradient.coalesce()
                    gradient = parameter.grad.values()
                local(gradient).clamp_(-limit, limit)
