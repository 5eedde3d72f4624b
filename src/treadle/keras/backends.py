"""Reaching the back end that Keras runs on, and no other."""

import importlib

import keras

from treadle.errors import UsageError
from treadle.keras.engine import Engine

_MODULES = {name: f"treadle.keras.on_{name}" for name in ("jax", "torch", "tensorflow")}


def engine_class() -> type[Engine]:
    name = keras.config.backend()
    if name not in _MODULES:
        raise UsageError(
            f"Keras's {name!r} back end is not supported. Set the environment variable "
            "KERAS_BACKEND to jax, torch or tensorflow, before Keras is imported."
        )
    found: type[Engine] = importlib.import_module(_MODULES[name]).ENGINE
    return found


def setup() -> None:
    """Under a launcher, join the other processes and choose this one's device.

    Call it before the model is made. On one process it changes nothing.
    """
    engine_class().set_up()
