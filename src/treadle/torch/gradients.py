"""The gradient's norm, and clipping."""

import math
from collections.abc import Sequence

import torch
from torch import nn


def norm_of(parameters: Sequence[nn.Parameter]) -> tuple[torch.Tensor, float]:
    """The L2 norm on the device and on the host. It is finite if every gradient is."""
    gradients = [
        gradient.coalesce().values() if gradient.is_sparse else gradient
        for parameter in parameters
        if (gradient := parameter.grad) is not None
    ]
    norm = nn.utils.get_total_norm(gradients)
    if not math.isfinite(value := norm.item()):
        # The squares may have overflowed, and not the gradients.
        norms = [g.abs().cpu().double().norm() for g in gradients]
        norm = torch.stack(norms).norm()
        value = norm.item()
    return norm, value


def clip(parameters: Sequence[nn.Parameter], limit: float, norm: torch.Tensor) -> None:
    """Scale by min(1, limit / (norm + 1e-6))."""
    sparse = any(p.grad is not None and p.grad.is_sparse for p in parameters)
    nn.utils.clip_grads_with_norm_(parameters, limit, norm, foreach=False if sparse else None)


def scale(parameters: Sequence[nn.Parameter], factor: float) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(factor)
