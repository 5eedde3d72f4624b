"""Seeding what Python code that loads batches may draw from in Keras and TensorFlow."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np

from treadle.core.walk import walk
from treadle.data._compat import uses_tensorflow
from treadle.keras import _compat


class LoadingSeeds:
    """The generators that `code` leads to, and that a run does not know of."""

    def __init__(self, code: Any) -> None:
        found = [each.value for each in walk({"": code}, streams=True, most=2000)]
        layers = [each for each in found if isinstance(each, keras.layers.Layer)]
        own = [each for each in found if isinstance(each, keras.random.SeedGenerator)]
        # A model that is being trained has its generators set for each pass anyway.
        self._keras = [*own, *(g for layer in layers for g in _compat.seed_generators(layer))]
        self._tensorflow = any(map(uses_tensorflow, found))
        self._first_word: int | None = None
        self.forks = not (self._tensorflow or layers)
        """Whether the code can run in a worker."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Around the loading of a batch, for which Python's generator has been seeded."""
        with ExitStack() as stack:
            if self._keras or self._tensorflow:
                word, streams = random.getrandbits(30), dict[object, int]()
                for each in self._keras:
                    # Layers that were given the same seed draw the same numbers, as in Keras.
                    stream = streams.setdefault(_compat.given_seed(each), len(streams))
                    each.state.assign(np.array([word, stream << 20], each.state.dtype))
                if self._tensorflow:
                    stack.enter_context(self._tensorflow_from(word))
            yield

    @contextmanager
    def _tensorflow_from(self, word: int) -> Iterator[None]:
        config = sys.modules["tensorflow"].config
        again, was_eager = word == self._first_word, config.functions_run_eagerly()
        self._first_word = word if self._first_word is None else self._first_word
        # A `tf.function` would keep the seeds of the batch for which it was traced.
        config.run_functions_eagerly(True)
        try:
            with _compat.tensorflow_seeded(word, used_before=again):
                yield
        finally:
            config.run_functions_eagerly(was_eager)
