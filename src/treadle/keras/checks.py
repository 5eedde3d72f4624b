"""What a model must be like for its training to be taken over."""

from typing import Any

import keras

from treadle.errors import UsageError

_STEPS = {
    "train_step": "Move the loss into compute_loss and the metrics into compute_metrics, or wrap "
    "the step in a plain function learner, batch -> dict of metrics",
    "test_step": "Move its work into compute_loss and compute_metrics",
    "compute_loss_and_updates": "Move the loss into compute_loss",
}


def check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__qualname__}"
        raise UsageError(f"The model must be a Keras 3 keras.Model, not a {kind}.")
    if not model.compiled or model.optimizer is None:
        raise UsageError(
            "The model is not compiled with an optimizer. First call "
            "model.compile(optimizer=..., loss=...)."
        )
    for method, advice in _STEPS.items():
        if overrides(model, method):
            raise UsageError(
                f"A custom {method} is not supported, and {type(model).__name__} has one: the "
                f"learner makes the step itself. {advice}."
            )
    if (distribution := keras.distribution.distribution()) is not None:
        raise UsageError(
            f"keras.distribution ({type(distribution).__name__}) is not supported. Leave out "
            "set_distribution, and start one process per device on the JAX or PyTorch back end."
        )
    if keras.config.is_nnx_enabled():
        raise UsageError("Keras's NNX mode is not supported. Unset KERAS_NNX_ENABLED.")
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise UsageError(
                f"stateful=True is not supported, and {layer.name} has it: micro-batches do not "
                "follow on from each other. Pass the state in and out with initial_state and "
                "return_state."
            )
        if getattr(layer, "synchronized", False):
            raise UsageError(
                f"synchronized=True is not supported, and {layer.name} has it: it mixes the "
                "processes' micro-batches. Leave it out, or use GroupNormalization."
            )


def overrides(model: Any, method: str) -> bool:
    """Whether the model's method is another than Keras's own."""
    bound = getattr(model, method, None)
    return getattr(bound, "__func__", bound) is not getattr(keras.Model, method, None)
