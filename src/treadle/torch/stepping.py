"""Calling one optimizer, in the fastest way that gives the bits of `optimizer.step()`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from treadle.torch.packing import Packing, step_unwrapped

# PyTorch wraps each optimizer's `step` in this, to call hooks and to label it for the profiler.
_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class Stepper:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        self._is_adam = type(optimizer) in (Adam, AdamW)
        self._is_known = self._is_adam or type(optimizer) is SGD
        self._packing = Packing(optimizer)

    def is_plain(self) -> bool:
        """Whether a step runs no code but PyTorch's, and so draws no random number."""
        optimizer = self._optimizer
        patched = vars(optimizer).get("step")
        return self._is_known and not (
            (patched is not None and not hasattr(patched, "_wrapped_by_lr_sched"))
            or getattr(type(optimizer).step, "__code__", None) is not _WRAPPER
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        )

    def can_skip_on_device(self) -> bool:
        """Fused kernels take a flag. A step that would create state must not be left to it."""
        state = self._optimizer.state
        for group in self._optimizer.param_groups:
            if not group.get("fused"):
                return False
            if group.get("momentum") != 0:
                for parameter in group["params"]:
                    if parameter.grad is not None and not state.get(parameter):
                        return False
        return self.is_plain()

    def step(self, closure: Callable[[], Any], skip: torch.Tensor | None, *, small: bool) -> None:
        """`skip` is 0 or 1 on the device. `small` says that calls cost more than arithmetic."""
        optimizer: Any = self._optimizer
        if not self.is_plain():
            optimizer.step(*[closure] if self._needs_closure else [])
            return
        # The scheduler's check of the order of calls is in a wrapper that is left out below.
        optimizer._opt_called = True
        profiled = torch._C._autograd._profiler_enabled()
        groups = optimizer.param_groups if small and self._is_adam else []
        chosen = [*filter(_leaves_foreach_open, groups)]
        if chosen and len(chosen) == len(groups) and not profiled and self._packing.step():
            return
        for group in chosen:
            group["foreach"] = True
        # This is how PyTorch's own GradScaler tells a fused optimizer.
        optimizer.found_inf = skip
        try:
            optimizer.step() if profiled else step_unwrapped(optimizer)
        finally:
            del optimizer.found_inf
            for group in chosen:
                group["foreach"] = None


def _leaves_foreach_open(group: dict[str, Any]) -> bool:
    """On a CPU, Adam's `foreach` form calls the same kernels as its default, with less Python."""
    if group["foreach"] is not None or group["fused"] or group["capturable"]:
        return False
    numbers = (group["lr"], group["weight_decay"], *group["betas"])
    return not group["differentiable"] and torch.Tensor not in map(type, numbers)
