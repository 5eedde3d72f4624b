"""What a task's function is given of a YAML file's `fit` section, and what it returns."""

from dataclasses import dataclass, fields
from typing import Any

from treadle.engine.fit_options import (
    EACH_EPOCH,
    FIVE_MINUTES,
    Cadence,
    every,
    maximize,
    minimize,
)
from treadle.errors import UsageError


@dataclass(frozen=True)
class Task:
    """What the function that a YAML file names as its `task` returns.

    Args:
        learner: What is trained, as for `Run`.
        train: The training data.
        valid: One validation set, a dict of named ones, or None.

    Example:
        def regression(lr: float = 0.1) -> treadle.Task:
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr)
            return treadle.Task(treadle.torch.Learner(model, optimizer, loss_fn), batches)
    """

    learner: Any
    train: Any
    valid: Any = None


@dataclass(frozen=True)
class BestSection:
    """`fit.best`, as in `{minimize: valid/loss, patience: 3}`."""

    minimize: str | None = None
    maximize: str | None = None
    patience: int | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        if (self.minimize is None) == (self.maximize is None):
            raise UsageError("Give either minimize or maximize, as in {minimize: valid/loss}.")


@dataclass(frozen=True)
class Fit:
    """A YAML file's `fit` section. A task's function gets it if it has a parameter `fit`.

    Args:
        epochs: The run's length in epochs, or None.
        steps: Its length in steps, or None. With both, the first that is reached ends the run.

    The other fields stand for the other arguments of `Run.fit`.

    Example:
        def task(fit: treadle.Fit, lr: float = 0.1) -> treadle.Task:
            ...
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, fit.steps)
    """

    epochs: int | None = None
    steps: int | None = None
    min_lr: float | None = None
    max_time: float | None = None
    validate: Cadence | dict[str, Cadence | None] | None = EACH_EPOCH
    checkpoint: Cadence | None = FIVE_MINUTES
    best: BestSection | None = None
    recover: bool = False


def fit_arguments(fit: Fit) -> dict[str, Any]:
    """The section as the arguments of `Run.fit`, but for `recover`."""
    given = {each.name: _checked_cadences(getattr(fit, each.name)) for each in fields(fit)}
    del given["recover"]
    if (best := fit.best) is not None:
        goal = maximize if best.minimize is None else minimize
        given["best"] = goal(best.minimize or best.maximize or "", best.patience, best.min_delta)
    return given


def _checked_cadences(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _checked_cadences(each) for name, each in value.items()}
    if isinstance(value, Cadence) and value is not EACH_EPOCH:
        return every(steps=value.steps, epochs=value.epochs, minutes=value.minutes)
    return value
