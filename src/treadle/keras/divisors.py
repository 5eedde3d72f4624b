"""What a loss is a mean over, which decides how micro-batches are weighted."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from keras import ops

from treadle.errors import UsageError
from treadle.keras import _compat


@contextmanager
def watched(divisors: list[Any]) -> Iterator[None]:
    """Adds the divisor of each Keras loss that is computed inside: None for the samples."""

    def see(values: Any, sample_weight: Any, mask: Any, reduction: str | None) -> None:
        # A loss that returns a scalar has left the reduction to another, or done its own.
        if reduction in (None, "none") or not len(getattr(values, "shape", ())):
            return
        factors = [mask, sample_weight if reduction == "mean_with_sample_weight" else None]
        present = [ops.cast(each, "float32") for each in factors if each is not None]
        if len(present) == 2:
            present = [ops.multiply(*_compat.same_rank(*present))]
        divisors.append(ops.sum(present[0]) if present and reduction != "sum" else None)

    with _compat.reductions_seen(see):
        yield


def weight_of(divisors: list[Any], compiled_loss: Any) -> Any:
    """A micro-batch's weight, or None for its samples."""
    counted = [divisor for divisor in divisors if divisor is not None]
    outputs = len(getattr(compiled_loss, "_flat_losses", None) or ())
    if len(counted) == 1 and outputs <= 1:
        return counted[0]
    return sum(counted) / len(counted) if len(counted) == len(divisors) >= max(outputs, 1) else None


def check_reductions(compiled_loss: Any, *, accumulating: bool) -> None:
    for each in getattr(compiled_loss, "_flat_losses", None) or ():
        reduction = each.loss.reduction
        if reduction in (None, "none") or (accumulating and reduction == "sum"):
            where = " in a step of several micro-batches" * (reduction == "sum")
            raise UsageError(
                f"reduction={reduction!r} is not supported{where}, and {each.loss.name} has it. "
                "Use the default, 'sum_over_batch_size', or 'mean_with_sample_weight'."
            )
