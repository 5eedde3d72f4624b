"""What Keras and TensorFlow offer only under private names, each with a check.

The adapter loads this under any version of Keras, so a name is looked up only when it is used.
"""

import functools
import importlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras

from treadle.errors import UsageError

_GLOBALS = "keras.src.backend.common.global_state"
_LOSSES = "keras.src.losses.loss"
_FILES = "keras.src.utils.file_utils"

IS_KERAS_3 = _GLOBALS in sys.modules
TRAINABLE = "_trainable"
"""The attribute behind a layer's `trainable`."""
CALLBACK_MODEL = "_model"
"""The attribute behind a callback's `model`."""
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


def _method(name: str) -> Callable[..., Any]:
    return lambda holder, *arguments, **options: _private(holder, name)(*arguments, **options)


def _function(module: str, name: str) -> Callable[..., Any]:
    return lambda *arguments, **options: _internal(module, name)(*arguments, **options)


raw_value = _reader("_value")  # Of a variable, whatever scope is open. None while it is made.
learnable_variables = _reader("_trainable_variables")  # Of a layer, frozen or not, or an optimizer.
seed_generators = _reader("_seed_generators")  # Of a layer.
given_seed = _reader("_initial_seed")  # Of a seed generator.
takes_training = _reader("_call_has_training_arg")
strategy_of = _reader("_distribute_strategy")  # In whose scope a model was made, or None.
loss_tracker = _reader("_loss_tracker")  # Each `compile` makes a new one.
compiled_metrics = _reader("_compile_metrics")  # One metric that holds them all, or None.
rate_holder = _reader("_learning_rate")  # An optimizer's variable or schedule.

all_layers = _method("_flatten_layers")
build_for_batch = _method("_symbolic_build")  # The model and what it was compiled with.
compute_loss = _method("_compute_loss")  # Takes `training`, whether or not the model's own does.
is_spared_decay = _method("_is_excluded_from_weight_decay")
drop_variable = _method("_untrack_variable")

call_symbolically = _function("keras.src.backend", "compute_output_spec")  # Builds, and no more.
torch_device = _function("keras.src.backend.torch.ops.core", "get_device")
same_rank = _function(_LOSSES, "squeeze_or_expand_to_same_rank")  # As a loss lines two arrays up.
open_file = _function(_FILES, "File")  # On a disk or in a store, as Keras's callbacks do.
_get_global = _function(_GLOBALS, "get_global_attribute")
_set_global = _function(_GLOBALS, "set_global_attribute")


def script_seed() -> int | None:
    """The last seed that was given to `keras.utils.set_random_seed`, which a run never calls."""
    return _get_global("global_random_seed") if IS_KERAS_3 else None


def swap_global_generator(generator: Any) -> Any:
    """In place of None, Keras makes one when it is needed, seeded from Python's generator."""
    if not IS_KERAS_3:
        return None
    before = _get_global("global_seed_generator")
    _set_global("global_seed_generator", generator)
    return before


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


@contextmanager
def tensorflow_seeded(seed: int, *, used_before: bool) -> Iterator[None]:
    """`tf.random.set_seed` for a block.

    That function drops every cached kernel, those of the training step too. This does so only
    where a random kernel was made, or one of the same seed may be left from before.
    """
    context = _internal("tensorflow.python.eager.context", "context")()
    before = _private(context, "_seed"), getattr(context, "_rng", None)
    if used_before:
        _private(context, "clear_kernel_cache")()
    context._seed, context._rng = seed, random.Random(seed)
    try:
        yield
    finally:
        if context._rng.random() != random.Random(seed).random():
            _private(context, "clear_kernel_cache")()
        context._seed, context._rng = before


def set_raw_values(variables: Sequence[Any], arrays: Sequence[Any]) -> None:
    """Hand over JAX's arrays as they are. `assign` would convert and check each at every step."""
    for variable, array in zip(variables, arrays, strict=True):
        variable._value = array


def parallelism(dataset: Any) -> tuple[int, bool]:
    """A `PyDataset`'s workers, and whether they are processes. Its constructor may not have run."""
    return getattr(dataset, "_workers", 1), getattr(dataset, "_use_multiprocessing", False)


def child_layers(holder: Any) -> list[Any]:
    """The layers directly in a layer. Any other object has none."""
    is_layer = IS_KERAS_3 and isinstance(holder, keras.layers.Layer)
    return list(_private(holder, "_layers")) if is_layer else []


def own_variables(layer: Any) -> list[Any]:
    return [*learnable_variables(layer), *_private(layer, "_non_trainable_variables")]


def local_metrics_result(model: Any) -> Any:
    """`get_metrics_result` without a back end's sum over processes."""
    return _internal("keras.src.trainers.trainer", "BaseTrainer").get_metrics_result(model)


def compile_arguments(model: Any) -> dict[str, Any]:
    """What the latest `compile` was given."""
    arguments: dict[str, Any] = _private(_private(model, "_compile_config"), "config")
    return arguments


def loss_weights(model: Any) -> Any:
    compiled = _private(model, "_compile_loss")
    return None if compiled is None else _private(compiled, "_user_loss_weights")


def compiled_losses(model: Any) -> list[Any]:
    """The `Loss` of each output, once the model has met a batch."""
    compiled = _private(model, "_compile_loss")
    listed = None if compiled is None else _private(compiled, "_flat_losses")
    return [each.loss for each in listed or ()]


@contextmanager
def rate_replaced(optimizer: Any, rate: Any) -> Iterator[None]:
    """Inside, an array stands for the optimizer's variable or schedule. Keras tracks none of it."""
    own = rate_holder(optimizer)
    vars(optimizer)["_learning_rate"] = rate
    try:
        yield
    finally:
        vars(optimizer)["_learning_rate"] = own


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


@contextmanager
def reductions_seen(see: Callable[..., None]) -> Iterator[None]:
    """Inside, `see(values, sample_weight=, mask=, reduction=)` is called as any `Loss` reduces.

    Only there does a mask show that the loss itself adds, as `ignore_class` does.
    """
    losses: Any = sys.modules.get(_LOSSES)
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
