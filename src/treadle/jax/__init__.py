"""Treadle for JAX."""

import importlib.util
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("jax") is None:
    raise ModuleNotFoundError(
        "treadle.jax needs JAX. Install Treadle with its `jax` extra.", name="jax"
    )

from treadle.jax.distributed import setup

if TYPE_CHECKING:
    from treadle.jax.learner import Learner

__all__ = ["Learner", "setup"]


def __getattr__(name: str) -> Any:
    # Late, because the core loads `adapter` in any program in which a library has imported JAX.
    if name != "Learner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.learner").Learner
