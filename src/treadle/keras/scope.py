"""The values that a pass gives a model's variables, among them its seed generators' states."""

import zlib
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from treadle.keras import _compat
from treadle.keras.adapter import eagerly
from treadle.keras.model import to_numpy

# Between the streams of two generators. Each draw moves a stream on by one.
_STRIDE = 1 << 20


class SeedGenerators:
    """`variables` hold their states. The last is that of `unseeded`, for draws with no seed."""

    def __init__(self, model: Any) -> None:
        found = (
            each for layer in _compat.all_layers(model) for each in _compat.seed_generators(layer)
        )
        own = {id(each): each for each in found}.values()
        self.unseeded = keras.random.SeedGenerator(0)
        self.variables = {str(place): g.state for place, g in enumerate([*own, self.unseeded])}
        # Layers that were given the same seed draw the same numbers, as in Keras: that is how an
        # image and its mask get the same flip.
        streams = [
            f"place {place}"
            if _compat.given_seed(each) is None
            else f"seed {_compat.given_seed(each)}"
            for place, each in enumerate(own)
        ]
        rows = [(0, zlib.crc32(stream.encode()) >> 2) for stream in [*streams, "global"]]
        self._table, self._dtype = np.array(rows, np.uint32), np.dtype(self.unseeded.state.dtype)

    def states(self, word: int) -> NDArray[Any]:
        """A row for each variable, for a micro-batch with this 32-bit seed."""
        table = self._table.copy()
        table[:, 0] = word
        return table.astype(self._dtype)

    def seed(self, word: int) -> None:
        """Assign those states, for code that calls the model itself."""
        for variable, state in zip(self.variables.values(), self.states(word), strict=True):
            variable.assign(state)


class PassScope(keras.StatelessScope):  # type: ignore[misc]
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
        if variable.name == _compat.SEED_STATE:
            return self._seed_for(variable)
        # Or PyTorch would leave a gradient there, for that variable's own learner to find.
        return ops.stop_gradient(_compat.raw_value(variable))

    def _note(self, variable: Any) -> bool:
        """Whether it is outside the model, and not just being made."""
        if id(variable) in self._own or _compat.raw_value(variable) is None:
            return False
        if variable.name != _compat.SEED_STATE:
            self.outside.setdefault(id(variable), variable)
        return True

    def _seed_for(self, variable: Any) -> Any:
        """SeedGenerators whose own states are equal draw the same numbers, as in Keras."""
        with eagerly():
            state = to_numpy(_compat.raw_value(variable))
        stream = self._streams.setdefault(state.tobytes(), len(self._streams) + 1)
        return self._seed + ops.convert_to_tensor(np.array([0, stream * _STRIDE], state.dtype))
