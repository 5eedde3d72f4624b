"""Giving Adam many small tensors as one. On a CPU its calls cost more than its arithmetic.

PyTorch's own optimizer still does that arithmetic, element by element, so no bit changes.
"""

import functools
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, Optimizer

# Beyond this mean size, copying the weights there and back costs more than it saves.
_MOST_ELEMENTS_EACH = 8192
_MOST_TRIES = 8


class Packing:
    """Makes an optimizer's steps through packs, where it can."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._packs: list[_Pack] = []
        self._tries = 0

    def step(self) -> bool:
        """Say whether the step was made."""
        optimizer, packs = self._optimizer, self._packs
        groups = optimizer.param_groups
        moving = [[p for p in group["params"] if p.grad is not None] for group in groups]
        if len(packs) != len(groups) or not all(map(_Pack.fits, packs, moving)):
            # Where other parameters move at each step, packing them anew would never pay.
            self._tries += 1
            if self._tries > _MOST_TRIES or not all(_suits(optimizer, each) for each in moving):
                return False
            packs = self._packs = [_Pack(optimizer, each) for each in moving]
        with torch.no_grad():
            for pack, group in zip(packs, groups, strict=True):
                pack.step(group)
        return True


class _Pack:
    """One group's parameters, as the only parameter of a second optimizer.

    The first optimizer's state becomes views of the second's, so that it is always up to date.
    """

    def __init__(self, optimizer: Optimizer, parameters: list[Any]) -> None:
        self._owner, self._parameters = optimizer, parameters
        self._whole = torch.cat([parameter.detach().flatten() for parameter in parameters])
        self._whole.grad = torch.empty_like(self._whole)
        self._weights = _parts(self._whole, parameters)
        self._inputs = self._weights + _parts(self._whole.grad, parameters)
        self._second: Any = type(optimizer)([self._whole])  # type: ignore[call-arg]
        states = [optimizer.state[parameter] for parameter in parameters]
        joined = self._second.state[self._whole]
        for key in states[0]:
            own = [state[key] for state in states]
            joined[key] = torch.cat([tensor.flatten() for tensor in own])
            for state, view in zip(states, _parts(joined[key], own), strict=True):
                state[key] = view
        self._counts = joined["step"]
        self._count = joined["step"] = self._counts[0].clone()
        self._version = self._counts._version
        # While the views live, no other tensor can have their identities.
        self._views = [value for state in states for value in state.values()]
        self._identities = [*map(id, self._views)]

    def fits(self, parameters: list[Any]) -> bool:
        """Whether these are its parameters, and nobody else has replaced or moved their state."""
        state = self._owner.state
        held = [id(value) for each in parameters for value in state.get(each, {}).values()]
        # A parameter that has only just begun to move has no state.
        same = held == self._identities and len(parameters) == len(self._parameters)
        return same and self._counts._version == self._version

    def step(self, group: dict[str, Any]) -> None:
        parameters, second = self._parameters, self._second
        second.param_groups[0] = group | {"params": [self._whole], "foreach": False}
        torch._foreach_copy_(self._inputs, parameters + [each.grad for each in parameters])
        step_unwrapped(second)
        torch._foreach_copy_(parameters, self._weights)
        self._version = self._counts.copy_(self._count)._version


def step_unwrapped(optimizer: Any) -> None:
    """A step without the wrapper that calls hooks, which costs a fifteenth of a small step."""
    type(optimizer).step.__wrapped__(optimizer)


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
