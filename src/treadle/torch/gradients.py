"""The gradient's norm, and clipping."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from treadle.torch.sharding import copies, is_sharded, local


def norm_of(parameters: Sequence[nn.Parameter], *, sharded: bool) -> tuple[torch.Tensor, float]:
    """The L2 norm on the device and on the host. It is finite if every gradient is."""
    gradients = [
        gradient.coalesce().values() if gradient.is_sparse else gradient
        for parameter in parameters
        if (gradient := parameter.grad) is not None
    ]
    norm = _over_processes(gradients) if sharded else nn.utils.get_total_norm(gradients)
    if not math.isfinite(value := norm.item()) and not sharded:
        # The squares may have overflowed, and not the gradients.
        norm = torch.stack([g.abs().cpu().double().norm() for g in gradients]).norm()
        value = norm.item()
    return norm, value


def _over_processes(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    size = dist.get_world_size()
    squares = [
        torch.linalg.vector_norm(local(g), dtype=torch.float64).square()
        / (copies(g) if is_sharded(g) else size)
        for g in gradients
    ]
    total = torch.stack(squares).sum()
    dist.all_reduce(total)
    return total.sqrt()


def clip(parameters: Sequence[nn.Parameter], limit: float, norm: torch.Tensor) -> None:
    """Scale by min(1, limit / (norm + 1e-6))."""
    if any(p.grad is not None and (p.grad.is_sparse or is_sharded(p)) for p in parameters):
        scale(parameters, (limit / (norm + 1e-6)).clamp(max=1))
    else:
        nn.utils.clip_grads_with_norm_(parameters, limit, norm)


def scale(parameters: Sequence[nn.Parameter], factor: float | torch.Tensor) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            local(parameter.grad).mul_(factor)
