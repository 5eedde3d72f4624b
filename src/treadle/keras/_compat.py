"""What Keras offers only under private names, each with a check."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
from keras.src.losses import loss as _losses

from treadle.errors import UsageError


def _private(holder: Any, name: str) -> Any:
    if not hasattr(holder, name):
        raise UsageError(
            f"Keras {keras.__version__} has no {name}, which Treadle relies on. Upgrade Treadle, "
            "or install Keras 3.16."
        )
    return getattr(holder, name)


def loss_weights(model: Any) -> Any:
    compiled = _private(model, "_compile_loss")
    return None if compiled is None else _private(compiled, "_user_loss_weights")


def compiled_losses(model: Any) -> list[Any]:
    """The `Loss` of each output, once the model has met a batch."""
    compiled = _private(model, "_compile_loss")
    listed = None if compiled is None else _private(compiled, "_flat_losses")
    return [each.loss for each in listed or ()]


@contextmanager
def losses_replaced(model: Any, losses: Sequence[Any]) -> Iterator[None]:
    """Inside, these functions stand for the `compiled_losses`."""
    compiled = _private(model, "_compile_loss")
    own = _private(compiled, "_flat_losses")
    compiled._flat_losses = [a._replace(loss=b) for a, b in zip(own, losses, strict=True)]
    try:
        yield
    finally:
        compiled._flat_losses = own


def is_spared_decay(optimizer: Any, variable: Any) -> bool:
    return bool(_private(optimizer, "_is_excluded_from_weight_decay")(variable))


def optimized(optimizer: Any) -> list[Any]:
    """The variables that an optimizer was built for."""
    return list(_private(optimizer, "_trainable_variables"))


def drop_variables(optimizer: Any, variables: Sequence[Any]) -> None:
    for variable in variables:
        _private(optimizer, "_untrack_variable")(variable)


def same_rank(one: Any, other: Any) -> tuple[Any, Any]:
    """Two arrays, as a loss lines them up before it multiplies them."""
    pair: tuple[Any, Any] = _private(_losses, "squeeze_or_expand_to_same_rank")(one, other)
    return pair


@contextmanager
def reductions_seen(see: Callable[..., None]) -> Iterator[None]:
    """Inside, `see(values, sample_weight=, mask=, reduction=)` is called as any `Loss` reduces.

    Only there does a mask show that the loss itself adds, as `ignore_class` does.
    """
    reduce = _private(_losses, "reduce_weighted_values")

    def watched(values: Any, *, dtype: Any = None, **how: Any) -> Any:
        see(values, **how)
        return reduce(values, dtype=dtype, **how)

    _losses.reduce_weighted_values = watched
    try:
        yield
    finally:
        _losses.reduce_weighted_values = reduce
