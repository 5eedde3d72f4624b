"""When a framework's scheduler is stepped, if not after every update."""

from dataclasses import dataclass
from typing import Any, Literal

from treadle.errors import UsageError


@dataclass(frozen=True)
class Schedule:
    """A scheduler, when it moves, and the metric that it is given."""

    scheduler: Any
    when: Literal["step", "epoch", "validation"]
    metric: str | None = None


def per_epoch(scheduler: Any) -> Schedule:
    """Step `scheduler` at the end of each epoch."""
    return Schedule(scheduler, "epoch")


def on_metric(scheduler: Any, name: str) -> Schedule:
    """Step `scheduler` with the metric `name`, after each validation that reports it."""
    if not isinstance(name, str):
        raise UsageError("Write on_metric(scheduler, 'valid/loss'), with the scheduler first.")
    return Schedule(scheduler, "validation", name)
