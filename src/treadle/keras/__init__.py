"""Treadle for Keras 3, on its JAX, PyTorch and TensorFlow back ends."""

import importlib
from typing import TYPE_CHECKING, Any

try:
    _version = importlib.import_module("keras").__version__
except ModuleNotFoundError as error:
    if error.name == "keras":
        _problem = "treadle.keras needs Keras 3. Install Treadle with its `keras` extra."
    else:
        _problem = (
            f"Keras cannot start without {error.name}. It needs a back end: install Treadle's "
            "`jax`, `torch` or `tensorflow` extra too, and set the environment variable "
            "KERAS_BACKEND to the same name."
        )
    raise ModuleNotFoundError(_problem, name=error.name) from error

if TYPE_CHECKING:
    from treadle.keras.backend import setup
    from treadle.keras.learner import Learner
    from treadle.keras.py_dataset import unshuffled

__all__ = ["Learner", "setup", "unshuffled"]


def __getattr__(name: str) -> Any:
    # Late, because the core loads `adapter` in any program that has imported any version of Keras.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if tuple(map(int, _version.split(".")[:2])) < (3, 16):
        raise ImportError(
            f"treadle.keras needs Keras 3.16 or later, and this is {_version}. Install Treadle "
            "with its `keras` extra."
        )
    module = {"Learner": "learner", "setup": "backend", "unshuffled": "py_dataset"}[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
