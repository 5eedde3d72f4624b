"""What `fit` remembers from launch to launch."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from treadle.best import Standing


class FitMemory:
    """`stop_requested` is read when saving: a checkpoint can come before `fit` hears of it."""

    def __init__(self, stop_requested: Callable[[], bool]) -> None:
        self._stop_requested = stop_requested
        self.limits: list[Any] | None = None
        """The limits of the `fit` that is running."""
        self.stopped_under: list[Any] | None = None
        self.ended: list[list[Any]] = []
        """For each `fit` whose reason the step and the epoch do not show: its limits, and that."""
        self.standing: Standing | None = None
        self.validated: dict[str, int] = {}
        self.peak_rate: float | None = None
        self.taken_over: tuple[int, list[str], bool] | None = None

    def note_stop(self) -> None:
        if self.limits is not None and self._stop_requested():
            self.stopped_under = self.limits

    def start_afresh(self, step: int, fits: Sequence[str], *, differs: bool) -> None:
        """Another run's best checkpoint is not this run's to keep, nor its end this run's.

        `fits` are those that the other run has begun, and `differs` compares the two scripts.
        """
        self.taken_over = (step, list(fits), differs)
        self.standing = self.stopped_under = self.peak_rate = None
        self.ended = []

    def forget(self, name: str) -> None:
        """Start best and patience afresh, if they followed this validation set."""
        self.validated.pop(name, None)
        if (held := self.standing) is not None and held.name.partition("/")[0] == name:
            self.standing = Standing(held.name, held.sign)
            self.ended = [each for each in self.ended if each[1] != "patience"]

    @property
    def best_step(self) -> int | None:
        return self.standing.step if self.standing else None

    def state_dict(self) -> dict[str, Any]:
        self.note_stop()
        return {
            "stopped_under": self.stopped_under,
            "ended": list(self.ended),
            "standing": self.standing and asdict(self.standing),
            "validated": dict(self.validated),
            "peak_rate": self.peak_rate,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stopped_under = state["stopped_under"]
        self.ended = state["ended"]
        self.standing = state["standing"] and Standing(**state["standing"])
        self.validated = state["validated"]
        self.peak_rate = state["peak_rate"]
