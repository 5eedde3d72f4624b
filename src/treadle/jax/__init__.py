"""Treadle for JAX."""

import importlib.util

if importlib.util.find_spec("jax") is None:
    raise ModuleNotFoundError(
        "treadle.jax needs JAX. Install Treadle with its `jax` extra.", name="jax"
    )

from treadle.jax.joining import setup
from treadle.jax.learner import Learner

__all__ = ["Learner", "setup"]
