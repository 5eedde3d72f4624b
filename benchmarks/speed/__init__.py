"""The rows of the speed table. Each module's `measure(quick)` yields `Times` and `Target`s."""

_PRETRAINED = {"HF_HUB_OFFLINE": "0", "OMP_NUM_THREADS": "2"}

ROWS = {
    "digits": ("against_trainers", {"KERAS_BACKEND": "torch"}),
    "fastest": ("fastest", {}),
    "jax": ("on_jax", {"KERAS_BACKEND": "jax"}),
    "jax-transformer": ("jax_transformer", {}),
    "jax-memory": ("jax_memory", {}),
    "keras-jax": ("on_keras", {"KERAS_BACKEND": "jax"}),
    "keras-torch": ("on_keras", {"KERAS_BACKEND": "torch"}),
    "keras-tensorflow": ("on_keras", {"KERAS_BACKEND": "tensorflow"}),
    "transformer": ("transformer", {}),
    "classification": ("classification", _PRETRAINED),
    "summaries": ("summaries", _PRETRAINED | {"OMP_NUM_THREADS": "1"}),
    "diagnostics": ("diagnostics", {}),
    "checks": ("checks", {}),
    "checkpoint": ("checkpoint", {}),
    "keeping": ("keeping", {}),
    "rollback": ("rollback", {}),
    "million": ("million", {}),
    "predict": ("predicting", {}),
    "import": ("importing", {}),
}
"""By name, the module and what it needs in its environment."""
