"""Calling one optimizer, in the fastest way that gives the bits of `optimizer.step()`.

The shortcuts rest on private names. Where a version of PyTorch lacks one, they are not taken.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from treadle.torch.packing import Packing

_profiling = getattr(torch.autograd, "_profiler_enabled", lambda: True)


class Stepper:
    """In each step `is_plain` comes first, and the other methods go by what it found."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        self._step: Any = _untouched_step(type(optimizer))
        self._hooks = _hooks(optimizer)
        self._packing = Packing(optimizer) if type(optimizer) in (Adam, AdamW) else None
        self._plain = self._shared = False
        self._addresses: list[int] = []

    def is_plain(self) -> bool:
        """Whether a step runs no code but PyTorch's, and so draws no random number."""
        optimizer, step = self._optimizer, self._step
        patched = vars(optimizer).get("step")
        self._plain = (
            type(optimizer).step is step
            and not any(self._hooks)
            # `functools.wraps` copies the scheduler's mark to whatever wraps its wrapper.
            and (
                patched is None
                or (hasattr(patched, "_wrapped_by_lr_sched") and patched.__wrapped__ is step)
            )
        )
        return self._plain

    def can_skip_on_device(self) -> bool:
        """Fused kernels take a flag. A step that would create state must not be left to it."""
        optimizer = self._optimizer
        if not (self._plain and getattr(optimizer, "_step_supports_amp_scaling", False)):
            return False
        for group in optimizer.param_groups:
            if not group.get("fused"):
                return False
            if group.get("momentum") != 0:
                for parameter in group["params"]:
                    if parameter.grad is not None and not optimizer.state.get(parameter):
                        return False
        return True

    def step(self, closure: Callable[[], Any], skip: torch.Tensor | None, *, small: bool) -> None:
        """`skip` is 0 or 1 on the device. `small` says that calls cost more than arithmetic."""
        optimizer: Any = self._optimizer
        if not self._plain:
            optimizer.step(*[closure] if self._needs_closure else [])
            return
        # The scheduler's check of the order of calls is in a wrapper that is left out below.
        optimizer._opt_called = True
        profiled, chosen = _profiling(), []
        if small and self._packing and (chosen := [*filter(_is_open, optimizer.param_groups)]):
            moving = [[p for p in group["params"] if p.grad is not None] for group in chosen]
            if self._share_memory(moving):
                chosen = []
            elif not profiled and self._packing.step(moving):
                return
        for group in chosen:
            group["foreach"] = True
        # This is how PyTorch's own GradScaler tells a fused optimizer.
        optimizer.found_inf = skip
        try:
            # The wrapper that calls hooks costs a fifteenth of a small step.
            optimizer.step() if profiled else self._step.__wrapped__(optimizer)
        finally:
            del optimizer.found_inf
            for group in chosen:
                group["foreach"] = None

    def _share_memory(self, groups: list[list[Any]]) -> bool:
        """Weights that are tied through `.data` must be moved one after the other."""
        if (addresses := [p.data_ptr() for group in groups for p in group]) != self._addresses:
            stores = {p.untyped_storage().data_ptr() for group in groups for p in group}
            self._addresses, self._shared = addresses, len(stores) < len(addresses)
        return self._shared


def _untouched_step(kind: type[Optimizer]) -> Any:
    """A known optimizer's `step`, if it is PyTorch's wrapper for hooks around PyTorch's own."""
    layers = (kind.step, getattr(kind.step, "__wrapped__", None))
    files = {getattr(getattr(layer, "__code__", None), "co_filename", None) for layer in layers}
    known = kind in (Adam, AdamW, SGD) and hasattr(kind.step, "hooked")
    return kind.step if known and files == {Optimizer.__init__.__code__.co_filename} else None


def _hooks(optimizer: Optimizer) -> list[Any]:
    """The live dicts of hooks around a step. True stands for one that cannot be found."""
    owners = {"_optimizer_step": optimizer, "_global_optimizer": sys.modules[Optimizer.__module__]}
    return [
        getattr(owner, f"{prefix}_{when}_hooks", True)
        for prefix, owner in owners.items()
        for when in ("pre", "post")
    ]


def _is_open(group: dict[str, Any]) -> bool:
    """On a CPU, Adam's `foreach` form calls the same kernels as its default, with less Python."""
    if group["foreach"] is not None or group["fused"] or group["capturable"]:
        return False
    numbers = (group["lr"], group["weight_decay"], *group["betas"])
    return not group["differentiable"] and torch.Tensor not in map(type, numbers)
