"""Giving Adam many small tensors as one. On a CPU its calls cost more than its arithmetic.

PyTorch's own function still does that arithmetic, element by element, so no bit changes.
"""

import functools
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, Optimizer
from torch.optim.adam import adam

# Beyond this mean size, copying the weights there and back costs more than it saves.
_MOST_ELEMENTS_EACH = 8192
_MOST_TRIES = 8

# What `_Pack.step` passes on, or knows to be off. An Adam with other options is not packed.
_OPTIONS = {
    "lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize",
    "foreach", "fused", "capturable", "differentiable",
}  # fmt: skip


class Packing:
    """Makes an Adam's steps through packs, where it can."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._packs: list[_Pack] = []
        known = optimizer.defaults.keys() == _OPTIONS and hasattr(torch, "_foreach_copy_")
        self._tries_left = _MOST_TRIES if known else 0

    def step(self, moving: list[list[Any]]) -> bool:
        """Say whether the step was made. `moving` has each group's parameters with a gradient."""
        optimizer, packs = self._optimizer, self._packs
        if len(moving) != len(optimizer.param_groups):
            return False
        if len(packs) != len(moving) or not all(map(_Pack.fits, packs, moving)):
            # Where other parameters move at each step, packing them anew would never pay.
            self._tries_left -= 1
            if self._tries_left < 0 or not all(_suits(optimizer, each) for each in moving):
                return False
            packs = self._packs = [_Pack(optimizer, each) for each in moving]
        with torch.set_grad_enabled(False):
            for pack, parameters, group in zip(packs, moving, optimizer.param_groups, strict=True):
                pack.step(parameters, group)
        return True


class _Pack:
    """One group's state, joined. The optimizer's own tensors become views of it."""

    def __init__(self, optimizer: Optimizer, parameters: list[Any]) -> None:
        self._owner = optimizer
        self._whole = torch.cat([parameter.detach().flatten() for parameter in parameters])
        self._gradient = torch.empty_like(self._whole)
        self._weights = _parts(self._whole, parameters)
        self._inputs = self._weights + _parts(self._gradient, parameters)
        states = [optimizer.state[parameter] for parameter in parameters]
        joined = self._joined = {key: _join([state[key] for state in states]) for key in states[0]}
        self._counts, self._count = joined["step"].numpy(), joined["step"][0]
        # While the joined tensors live, no other can have these addresses.
        self._addresses = [value.data_ptr() for state in states for value in state.values()]

    def fits(self, parameters: list[Any]) -> bool:
        """Whether these parameters hold its state, and have still made equally many steps."""
        state = self._owner.state
        try:
            held = [value.data_ptr() for each in parameters for value in state[each].values()]
        except AttributeError:  # A handler has put something else in the state.
            return False
        # A parameter that has only just begun to move has no state.
        same = held == self._addresses and len(parameters) == len(self._weights)
        return same and len(set(self._counts.tolist())) == 1

    def step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        joined, (beta1, beta2) = self._joined, group["betas"]
        torch._foreach_copy_(self._inputs, parameters + [each.grad for each in parameters])
        adam(
            [self._whole],
            [self._gradient],
            [joined["exp_avg"]],
            [joined["exp_avg_sq"]],
            [joined["max_exp_avg_sq"]] if group["amsgrad"] else [],
            [self._count],
            foreach=False,
            decoupled_weight_decay=group["decoupled_weight_decay"],
            amsgrad=group["amsgrad"],
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=group["maximize"],
        )
        torch._foreach_copy_(parameters, self._weights)
        self._counts.fill(self._counts[0])


def _join(tensors: list[torch.Tensor]) -> torch.Tensor:
    """They stay the same objects, so whoever holds one still sees it move."""
    whole = torch.cat([tensor.flatten() for tensor in tensors])
    for tensor, part in zip(tensors, _parts(whole, tensors), strict=True):
        tensor.data = part
    return whole


def _parts(whole: torch.Tensor, like: list[Any]) -> list[torch.Tensor]:
    pieces = whole.split([each.numel() for each in like])
    return [piece.view(each.shape) for piece, each in zip(pieces, like, strict=True)]


def _suits(optimizer: Optimizer, parameters: list[Any]) -> bool:
    """Whether they are small, of one type, and have made equally many steps."""
    states = [optimizer.state.get(parameter, {}) for parameter in parameters]
    if not parameters or not all(map(_is_ordinary, parameters, states)):
        return False
    if sum(map(torch.numel, parameters)) > _MOST_ELEMENTS_EACH * len(parameters):
        return False
    counts = torch.stack([state["step"] for state in states])
    alike = len({(each.dtype, *state) for each, state in zip(parameters, states, strict=True)}) == 1
    return alike and counts.equal(counts.roll(1)) and _rounds_alike_anywhere(parameters[0].dtype)


def _is_ordinary(parameter: nn.Parameter, state: dict[str, Any]) -> bool:
    moments = [value for key, value in state.items() if key != "step"]
    return "step" in state and all(
        type(each) in (torch.Tensor, nn.Parameter)
        and (each.dtype, each.shape) == (parameter.dtype, parameter.shape)
        and each.is_cpu
        and each.is_contiguous()
        for each in (parameter, *moments)
    )


@functools.cache
def _rounds_alike_anywhere(dtype: torch.dtype) -> bool:
    """A kernel has other code for a tensor's last few elements. Whether that rounds alike here."""
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(3, 96, generator=generator, dtype=dtype, device="cpu")
    results = []
    for size in (96, 3):
        weights = [part.clone() for part in numbers[0].split(size)]
        optimizer = Adam(weights, lr=0.3, betas=(0.7, 0.6), weight_decay=0.3, foreach=True)
        for gradients in numbers[1:]:
            for weight, gradient in zip(weights, gradients.split(size), strict=True):
                weight.grad = gradient
            optimizer.step()
        states = [optimizer.state[weight] for weight in weights]
        moments = [[state[key] for state in states] for key in ("exp_avg", "exp_avg_sq")]
        results.append(torch.stack([torch.cat(parts) for parts in (weights, *moments)]))
    return torch.equal(*results)
