"""How a gradient moves the parameters."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any


class Rule(ABC):
    """An optimizer as pure functions of pytrees. `apply`, `clipped` and `rate` are traced."""

    @abstractmethod
    def init(self, params: Any) -> Any:
        """The state before the first update."""

    @abstractmethod
    def apply(self, gradient: Any, state: Any, params: Any, loss: Any) -> tuple[Any, Any]:
        """The new parameters and the new state."""

    def clipped(self, gradient: Any) -> Any:
        """100 if `apply` will clip this gradient and 0 if not, or None if that is not known."""
        return None

    def frozen(self, state: Any, params: Any) -> set[int]:
        """The places among the leaves of `params` of those that `apply` can never move."""
        return set()

    def rate(self, before: Any, after: Any) -> Any:
        """The learning rate of the update between these two states, or None if none is shown."""
        return None

    def settings(self, state: Any) -> dict[str, Any]:
        """The starting settings by name, given the first state."""
        return {}

    def overruled(self, stored: Any, first: Any, settings: Mapping[str, Any]) -> Any:
        """A state that was saved under other `settings`, with those of `first` in their place."""
        return stored
