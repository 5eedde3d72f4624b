"""What a compiled loss is a mean over, which decides how micro-batches are weighted."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from keras import ops
from keras.src.backend.common.masking import get_keras_mask
from keras.src.losses.loss import squeeze_or_expand_to_same_rank

from treadle.errors import UsageError


class _Watched:
    """Calls a loss, and notes what it divided by: None for the samples."""

    def __init__(self, loss: Any, divisors: list[Any]) -> None:
        self._loss, self._divisors = loss, divisors

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        seen = []

        def call(*arguments: Any) -> Any:
            seen.append(self._loss.call(*arguments))
            return seen[-1]

        # Only the unreduced values show a mask that the loss adds, as `ignore_class` does.
        twin = object.__new__(type(self._loss))
        vars(twin).update(vars(self._loss), call=call)
        masks = [get_keras_mask(y_pred)]
        value = twin(y_true, y_pred, sample_weight)
        self._divisors.append(self._divisor(seen[0], masks, sample_weight) if seen else None)
        return value

    def _divisor(self, unreduced: Any, masks: list[Any], sample_weight: Any) -> Any:
        reduction = self._loss.reduction
        if reduction == "sum" or not len(unreduced.shape):
            return None
        factors = [*masks, get_keras_mask(unreduced)]
        factors += [sample_weight] if reduction == "mean_with_sample_weight" else []
        counted = None
        for factor in (ops.cast(each, "float32") for each in factors if each is not None):
            pair = (
                (1, factor) if counted is None else squeeze_or_expand_to_same_rank(counted, factor)
            )
            counted = pair[0] * pair[1]
        return None if counted is None else ops.sum(counted)


@contextmanager
def watched(compiled_loss: Any) -> Iterator[list[Any]]:
    """Gathers the divisor of each output's loss that is computed inside."""
    divisors: list[Any] = []
    if compiled_loss is None or not compiled_loss.built:
        yield divisors
        return
    own = compiled_loss._flat_losses
    compiled_loss._flat_losses = [each._replace(loss=_Watched(each.loss, divisors)) for each in own]
    try:
        yield divisors
    finally:
        compiled_loss._flat_losses = own


def weight_of(divisors: list[Any]) -> Any:
    """A micro-batch's weight, or None for its samples."""
    if not divisors or any(divisor is None for divisor in divisors):
        return None
    return divisors[0] if len(divisors) == 1 else sum(divisors) / len(divisors)


def check_reductions(compiled_loss: Any, *, accumulating: bool) -> None:
    for each in getattr(compiled_loss, "_flat_losses", None) or ():
        reduction = each.loss.reduction
        if reduction in (None, "none") or (accumulating and reduction == "sum"):
            where = " in a step of several micro-batches" * (reduction == "sum")
            raise UsageError(
                f"reduction={reduction!r} is not supported{where}, and {each.loss.name} has it. "
                "Use the default, 'sum_over_batch_size', or 'mean_with_sample_weight'."
            )
