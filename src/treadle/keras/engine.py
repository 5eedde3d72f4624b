"""What differs between Keras's back ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from treadle.core.seeds import Seeds
from treadle.diagnostics import Diagnostics
from treadle.keras.objective import Objective
from treadle.keras.optimizer import Optimizer
from treadle.learners.protocol import MicroBatch, Report, Setup, Step, Update


class Engine(ABC):
    """Runs a built model's steps. Between them, Keras's variables hold all its state.

    Only the diagnostics' state is the engine's own. It can evaluate from the beginning, and train
    after `start`.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        diagnostics: Diagnostics | None,
        setup: Setup,
    ) -> None:
        self.objective, self.weights, self.optimizer = objective, objective.weights, optimizer
        self.diagnostics, self.setup = diagnostics, setup

    @staticmethod
    @abstractmethod
    def set_up() -> None:
        """Join the processes that a launcher has started."""

    @staticmethod
    @abstractmethod
    def check(model: Any, setup: Setup) -> None:
        """Refuse a run that this back end cannot do."""

    @staticmethod
    def settings_for(setup: Setup) -> AbstractContextManager[object]:
        """The global settings that a stretch of work needs."""
        return nullcontext()

    @staticmethod
    def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
        """A fast version of a pure function of arrays."""
        return fn

    @abstractmethod
    def start(self, diagnostics: Any, *, predict: bool) -> None:
        """Called by all processes together, once the optimizer is built, and again if it changes.

        `diagnostics` is their stored state or None. `predict` puts the outputs in steps' reports.
        """

    @abstractmethod
    def step(self, step: Step) -> Update:
        """Learn from the step's micro-batches, or change nothing."""

    @abstractmethod
    def measure(self, micro_batch: MicroBatch, seeds: Seeds, *, predict: bool) -> Report:
        """Evaluate with the model's own loss and metrics."""

    @abstractmethod
    def call(self, fn: Callable[[Any], Any], micro_batch: MicroBatch, seeds: Seeds) -> Report:
        """Evaluate with a user's function of the batch, which is not compiled."""

    def forget_passes(self) -> None:  # noqa: B027
        """Have the passes traced again, because Python values that they read have changed."""

    def rest(self) -> None:  # noqa: B027
        """Called after every stretch of work."""

    @abstractmethod
    def diagnostics_state(self) -> Any:
        """A tree of arrays, or None."""
