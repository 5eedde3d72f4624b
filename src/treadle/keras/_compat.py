"""What Keras and TensorFlow offer only under private names, each with a check.

The adapter loads this under any version of Keras, so a name is looked up only when it is used.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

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


def _reader(name: str) -> Callable[[Any], Any]:
    return lambda holder: _private(holder, name)


raw_value = _reader("_value")  # Of a variable, whatever scope is open. None while it is made.
learnable_variables = _reader("_trainable_variables")  # Of a layer, frozen or not, or an optimizer.
seed_generators = _reader("_seed_generators")  # Of a layer.
given_seed = _reader("_initial_seed")  # Of a seed generator.
takes_training = _reader("_call_has_training_arg")
strategy_of = _reader("_distribute_strategy")  # In whose scope a model was made, or None.
loss_tracker = _reader("_loss_tracker")  # Each `compile` makes a new one.
compiled_metrics = _reader("_compile_metrics")  # One metric that holds them all, or None.
rate_holder = _reader("_learning_rate")  # An optimizer's variable or schedule.


def script_seed() -> int | None:
    """The last seed that was given to `keras.utils.set_random_seed`, which a run never calls."""
    if not IS_KERAS_3:
        return None
    return cast(int | None, _internal(_GLOBALS, "get_global_attribute")("global_random_seed"))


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


def own_variables(layer: Any) -> list[Any]:
    return [*learnable_variables(layer), *_private(layer, "_non_trainable_variables")]


def build_for_batch(model: Any, batch: tuple[Any, ...]) -> None:
    """Build the model and what it was compiled with, as `fit` does first."""
    _private(model, "_symbolic_build")(data_batch=batch)


def compute_loss(model: Any, *arguments: Any, training: bool) -> Any:
    """The model's `compute_loss`, which need not take `training`."""
    return _private(model, "_compute_loss")(*arguments, training=training)


def local_metrics_result(model: Any) -> Any:
    """`get_metrics_result` without a back end's sum over processes."""
    return _internal("keras.src.trainers.trainer", "BaseTrainer").get_metrics_result(model)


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


def register_tensor(root: Any, name: str, tensor: Any, *, parameter: bool) -> None:
    """Put a tensor into a PyTorch module, whose own methods refuse a name such as `forward`."""
    *path, last = name.split(".")
    for key in path:
        root = root._modules.setdefault(key, type(root)())
    (root._parameters if parameter else root._buffers)[last] = tensor
