"""Treadle for PyTorch."""

import importlib.util
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "treadle.torch needs PyTorch. Install Treadle with its `torch` extra.", name="torch"
    )

if TYPE_CHECKING:
    from treadle.torch.decay import decay_groups
    from treadle.torch.devices import setup
    from treadle.torch.learner import Learner

__all__ = ["Learner", "decay_groups", "setup"]
_MODULES = {"Learner": "learner", "decay_groups": "decay", "setup": "devices"}


def __getattr__(name: str) -> Any:
    # Late, because the core loads `adapter` in any program that has imported PyTorch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
