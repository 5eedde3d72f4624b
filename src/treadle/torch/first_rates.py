"""The start that PyTorch's schedulers would have had, had the optimizer been given another rate."""

import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch.optim import lr_scheduler

from treadle.torch import _compat

# The cycling ones have rates of their own, and any other class may have.
_FOLLOWING = (
    "LambdaLR", "MultiplicativeLR", "StepLR", "MultiStepLR", "ConstantLR", "LinearLR",
    "ExponentialLR", "PolynomialLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts",
    "SequentialLR", "ChainedScheduler", "ReduceLROnPlateau",
)  # fmt: skip


def follows_optimizer(scheduler: Any, start: dict[str, Any]) -> bool:
    """Whether it has only the optimizer's rates to go by. `start` is its first state."""
    return all(
        type(each) in [getattr(lr_scheduler, name) for name in _FOLLOWING]
        and state.get("last_epoch", 0) <= 0
        for each, state, _ in _parts(scheduler, start)
    )


def rebase(scheduler: Any, start: dict[str, Any], index: int, values: dict[str, Any]) -> None:
    """Make again the step that its constructor made, in `start` and in a group's `values`."""
    for each, state, is_active in _parts(scheduler, start):
        if "base_lrs" not in state:
            continue
        state["base_lrs"][index] = copy.deepcopy(values["initial_lr"])
        if is_active:
            trial = copy.copy(each)
            vars(trial).update(state | _compat.IN_FIRST_STEP)
            trial.optimizer = SimpleNamespace(param_groups=[values])
            trial.base_lrs = [values["initial_lr"]]
            trial.lr_lambdas = getattr(each, "lr_lambdas", [])[index : index + 1]
            (values["lr"],) = trial.get_lr()
    for _, state, _ in _parts(scheduler, start):
        if _compat.LAST_RATES in state:
            state[_compat.LAST_RATES][index] = copy.deepcopy(values["lr"])


def _parts(scheduler: Any, state: Any, is_active: bool = True) -> Iterator[tuple[Any, Any, bool]]:
    """Each scheduler in it, with its state and whether it sets the first rate."""
    yield scheduler, state, is_active
    in_turn = isinstance(scheduler, lr_scheduler.SequentialLR)
    for place, inner in enumerate(getattr(scheduler, _compat.INNER_SCHEDULERS, ())):
        own = state[_compat.INNER_SCHEDULERS][place]
        yield from _parts(inner, own, is_active and not (in_turn and place))
