"""What Keras and TensorFlow offer only under private names, each with a check.

The adapter loads this under any version of Keras, so a name is looked up only when it is used.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras

from treadle.errors import UsageError

_GLOBALS = "keras.src.backend.common.global_state"
_LOSSES = "keras.src.losses.loss"

IS_KERAS_3 = _GLOBALS in sys.modules
TRAINABLE = "_trainable"
"""The attribute behind a layer's `trainable`."""
SEED_STATE = "seed_generator_state"
"""The name of a seed generator's variable."""


def _missing(name: str) -> UsageError:
    return UsageError(
        f"Keras {keras.__version__} has no {name}, which Treadle relies on. Upgrade Treadle, "
        "or install Keras 3.16."
    )


def _private(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except AttributeError:
        raise _missing(name) from None


@functools.cache
def _internal(module: str, name: str) -> Any:
    try:
        return _private(importlib.import_module(module), name)
    except ImportError as error:
        raise _missing(module) from error


def script_seed() -> int | None:
    """The last seed that was given to `keras.utils.set_random_seed`."""
    get = _internal(_GLOBALS, "get_global_attribute") if IS_KERAS_3 else {}.get
    seed: int | None = get("global_random_seed")
    return seed


def swap_global_generator(generator: Any) -> Any:
    """In place of None, Keras makes one when it is needed, seeded from Python's generator."""
    if not IS_KERAS_3:
        return None
    before = _internal(_GLOBALS, "get_global_attribute")("global_seed_generator")
    _internal(_GLOBALS, "set_global_attribute")("global_seed_generator", generator)
    return before


def call_symbolically(fn: Any, *arguments: Any, **options: Any) -> Any:
    """Call `fn` with `KerasTensor`s, which builds what it uses and computes nothing."""
    return _internal("keras.src.backend", "compute_output_spec")(fn, *arguments, **options)


def torch_device() -> Any:
    return _internal("keras.src.backend.torch.ops.core", "get_device")()


@contextmanager
def tensorflow_determinism() -> Iterator[None]:
    """TensorFlow's public interface can switch its deterministic operations on, and not off."""
    config = functools.partial(_internal, "tensorflow.python.framework.config")
    was_on = config("is_op_determinism_enabled")()
    config("enable_op_determinism")()
    try:
        yield
    finally:
        if not was_on:
            config("disable_op_determinism")()


def raw_value(variable: Any) -> Any:
    """The back end's array, whatever scope is open. None while the variable is being made."""
    return _private(variable, "_value")


def set_raw_values(variables: Sequence[Any], arrays: Sequence[Any]) -> None:
    """Hand over JAX's arrays as they are. `assign` would convert and check each at every step."""
    for variable, array in zip(variables, arrays, strict=True):
        variable._value = array


def all_layers(model: Any) -> list[Any]:
    return list(_private(model, "_flatten_layers")())


def child_layers(holder: Any) -> list[Any]:
    """The layers directly in a layer. Any other object has none."""
    is_layer = IS_KERAS_3 and isinstance(holder, keras.layers.Layer)
    return list(_private(holder, "_layers")) if is_layer else []


def learnable_variables(holder: Any) -> list[Any]:
    """A layer's own, frozen or not, or those that an optimizer was built for."""
    return list(_private(holder, "_trainable_variables"))


def own_variables(layer: Any) -> list[Any]:
    return [*learnable_variables(layer), *_private(layer, "_non_trainable_variables")]


def seed_generators(layer: Any) -> list[Any]:
    return list(_private(layer, "_seed_generators"))


def given_seed(generator: Any) -> Any:
    return _private(generator, "_initial_seed")


def takes_training(model: Any) -> bool:
    return bool(_private(model, "_call_has_training_arg"))


def strategy_of(model: Any) -> Any:
    """The `tf.distribute` strategy in whose scope the model was made, or None."""
    return _private(model, "_distribute_strategy")


def build_for_batch(model: Any, batch: tuple[Any, ...]) -> None:
    """Build the model and what it was compiled with, as `fit` does first."""
    _private(model, "_symbolic_build")(data_batch=batch)


def compute_loss(model: Any, *arguments: Any, training: bool) -> Any:
    """The model's `compute_loss`, which need not take `training`."""
    return _private(model, "_compute_loss")(*arguments, training=training)


def loss_tracker(model: Any) -> Any:
    """The metric that follows the loss. Each `compile` makes a new one."""
    return _private(model, "_loss_tracker")


def compiled_metrics(model: Any) -> Any:
    """One metric that holds all that were given to `compile`, or None."""
    return _private(model, "_compile_metrics")


def local_metrics_result(model: Any) -> Any:
    """`get_metrics_result` without a back end's sum over processes."""
    return _internal("keras.src.trainers.trainer", "BaseTrainer").get_metrics_result(model)


def rate_holder(optimizer: Any) -> Any:
    """The variable or the schedule that gives the learning rate."""
    return _private(optimizer, "_learning_rate")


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


def drop_variables(optimizer: Any, variables: Sequence[Any]) -> None:
    for variable in variables:
        _private(optimizer, "_untrack_variable")(variable)


def same_rank(one: Any, other: Any) -> tuple[Any, Any]:
    """Two arrays, as a loss lines them up before it multiplies them."""
    pair: tuple[Any, Any] = _internal(_LOSSES, "squeeze_or_expand_to_same_rank")(one, other)
    return pair


@contextmanager
def reductions_seen(see: Callable[..., None]) -> Iterator[None]:
    """Inside, `see(values, sample_weight=, mask=, reduction=)` is called as any `Loss` reduces.

    Only there does a mask show that the loss itself adds, as `ignore_class` does.
    """
    losses: Any = importlib.import_module(_LOSSES)
    reduce = _private(losses, "reduce_weighted_values")

    def watched(values: Any, *, dtype: Any = None, **how: Any) -> Any:
        see(values, **how)
        return reduce(values, dtype=dtype, **how)

    losses.reduce_weighted_values = watched
    try:
        yield
    finally:
        losses.reduce_weighted_values = reduce
