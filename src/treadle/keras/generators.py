"""A model's seed generators, whose states are made anew for each micro-batch."""

import zlib
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray


class Generators:
    """`variables` hold their states. The last is that of `unseeded`, for draws with no seed."""

    def __init__(self, model: Any) -> None:
        found = (each for layer in model._flatten_layers() for each in layer._seed_generators)
        own = {id(each): each for each in found}.values()
        self.unseeded = keras.random.SeedGenerator(0)
        self.variables = {str(place): g.state for place, g in enumerate([*own, self.unseeded])}
        # Layers that were given the same seed draw the same numbers, as in Keras: that is how an
        # image and its mask get the same flip.
        streams = [
            f"place {place}" if each._initial_seed is None else f"seed {each._initial_seed}"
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
