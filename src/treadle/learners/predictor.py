"""What `predict` asks of a model's framework."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from treadle.core.fingerprints import digest
from treadle.learners.protocol import MicroBatch


class Predictor:
    """Runs a model as validation does. As it is, it suits one that has no mode and no device."""

    lockstep = False
    """Whether all processes must make equally many passes."""
    shares_batches = False
    """Whether they must also make them on the same batches."""

    def __init__(self, model: Any, weights: Any = None) -> None:
        self.model, self._weights = model, model if weights is None else weights
        self.is_opaque = weights is None
        """Whether no framework knows the model, so that `weights` may miss some of them."""

    def evaluating(self) -> AbstractContextManager[object]:
        """Around all the calls. On leaving, the model is as it was."""
        return nullcontext()

    def call(self, fn: Callable[[Any, Any], Any], micro_batch: MicroBatch) -> Any:
        return fn(self.model, micro_batch.data)

    def weights(self) -> str:
        """A text that changes with them, and not with the processes. All of those call it."""
        return digest(self._weights)
