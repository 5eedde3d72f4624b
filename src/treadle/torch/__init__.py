"""Treadle for PyTorch."""

import importlib.util
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "treadle.torch needs PyTorch. Install Treadle with its `torch` extra.", name="torch"
    )

if TYPE_CHECKING:
    from treadle.torch.devices import setup
    from treadle.torch.learner import Learner

__all__ = ["Learner", "setup"]


def __getattr__(name: str) -> Any:
    # Late, because the core loads `adapter` in any program that has imported PyTorch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "learner" if name == "Learner" else "devices"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
