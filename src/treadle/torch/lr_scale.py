"""Scaling optimizers' rates for the length of an update, so that no scheduler sees the scale."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from treadle.errors import UsageError


def check_scalable(optimizers: Sequence[Optimizer]) -> None:
    for each in optimizers:
        # Rprop reads its rate only once, to make its state.
        unread = isinstance(each, torch.optim.Rprop)
        if unread or any(group.get("lr") is None for group in each.param_groups):
            raise UsageError(
                f"The learning rate cannot be scaled: this {type(each).__name__} chooses its own "
                "step sizes. Use an optimizer that follows its `lr`, or leave the scale at 1."
            )


@contextmanager
def scaled(optimizer: Optimizer, scale: float) -> Iterator[None]:
    """Inside the block, the groups hold `scale` times their rates."""
    groups = list(optimizer.param_groups)
    own: list[Any] = [None] * len(groups)
    placed = own.copy()

    def place(*_: Any) -> None:
        for index, group in enumerate(groups):
            if group["lr"] is not placed[index]:
                own[index] = group["lr"]
                group["lr"] = placed[index] = own[index] * scale

    place()
    try:
        with ExitStack() as stack:
            # A wrapper may set the rate itself, just before the optimizer inside it steps.
            for inner in vars(optimizer).values():
                if isinstance(inner, Optimizer) and type(inner).__module__.startswith("torch."):
                    stack.enter_context(inner.register_step_pre_hook(place))
            yield
    finally:
        for group, before, given in zip(groups, own, placed, strict=True):
            # An optimizer that adapts its rate has adapted the scaled one.
            group["lr"] = before if group["lr"] is given or not scale else group["lr"] / scale


@contextmanager
def scaled_in_steps(optimizers: Sequence[Optimizer], scale: float) -> Iterator[None]:
    """Inside the block, these optimizers are `scaled` whenever the script steps them."""
    stepping: list[Optimizer] = []

    def before(optimizer: Optimizer, *_: Any) -> None:
        # A wrapper has already scaled the optimizer inside it, and a class its base class.
        if stepping or optimizer in optimizers:
            if not stepping:
                update.enter_context(scaled(optimizer, scale))
            stepping.append(optimizer)

    def after(*_: Any) -> None:
        del stepping[-1:]
        if not stepping:
            update.close()

    with (
        ExitStack() as update,
        register_optimizer_step_pre_hook(before),
        register_optimizer_step_post_hook(after),
    ):
        yield
