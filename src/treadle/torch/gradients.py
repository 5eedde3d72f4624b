"""The gradient's norm, and clipping."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from treadle.torch.sharding import copies, is_sharded, local


def norm_of(gradients: Sequence[torch.Tensor], *, sharded: bool, at_once: bool) -> torch.Tensor:
    """The L2 norm, on the device. `at_once` joins the gradients first, which suits small ones."""
    dense = _dense(gradients)
    if sharded:
        return _over_processes(dense)
    if at_once:
        norm: torch.Tensor = torch.linalg.vector_norm(torch.cat([g.reshape(-1) for g in dense]))
        return norm
    return nn.utils.get_total_norm(dense)


def wide_norm_of(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    """The norm in 64 bits, for when the squares may have overflowed, and not the gradients."""
    norms = [g.abs().cpu().double().norm() for g in _dense(gradients)]
    norm: torch.Tensor = torch.stack(norms).norm()
    return norm


def _dense(gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [g.coalesce().values() if g.is_sparse else g for g in gradients]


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
