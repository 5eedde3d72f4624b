"""Where a pass keeps its variables' values, and finds those that are outside the model."""

from collections.abc import Collection
from typing import Any

import keras
import numpy as np
from keras import ops

from treadle.keras.adapter import eagerly
from treadle.keras.weights import to_numpy

_SEED_STATE = "seed_generator_state"

# Between the streams of two generators. Each draw moves a stream on by one.
_STRIDE = 1 << 20


class Scope(keras.StatelessScope):  # type: ignore[misc]
    """Starts from arrays by their variables' identities, and notes what is done with variables.

    `own` are the identities of the model's. `seed` is the state from which those of other seed
    generators are derived.
    """

    def __init__(self, arrays: dict[int, Any], own: Collection[int], seed: Any) -> None:
        super().__init__(collect_losses=True)
        self.state_mapping, self._own, self._seed = arrays, own, seed
        self._streams: dict[bytes, int] = {}
        self.outside: dict[int, Any] = {}
        """In the order of their first use."""
        self.assigned: set[int] = set()
        self.read: set[int] = set()
        """Those that were read before anything was assigned to them."""

    def add_update(self, update: tuple[Any, Any]) -> None:
        super().add_update(update)
        self.assigned.add(id(update[0]))
        self._note(update[0])

    def get_current_value(self, variable: Any) -> Any:
        if id(variable) not in self.assigned:
            self.read.add(id(variable))
        value = super().get_current_value(variable)
        if not self._note(variable) or value is not None:
            return value
        if variable.name == _SEED_STATE:
            return self._seed_for(variable)
        # Or PyTorch would leave a gradient there, for that variable's own learner to find.
        return ops.stop_gradient(variable._value)

    def _note(self, variable: Any) -> bool:
        """Whether it is outside the model, and not just being made."""
        if id(variable) in self._own or variable._value is None:
            return False
        if variable.name != _SEED_STATE:
            self.outside.setdefault(id(variable), variable)
        return True

    def _seed_for(self, variable: Any) -> Any:
        """Generators whose own states are equal draw the same numbers, as in Keras."""
        with eagerly():
            state = to_numpy(variable._value)
        stream = self._streams.setdefault(state.tobytes(), len(self._streams) + 1)
        return self._seed + ops.convert_to_tensor(np.array([0, stream * _STRIDE], state.dtype))
