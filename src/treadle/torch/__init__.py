"""Treadle for PyTorch."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "treadle.torch needs PyTorch. Install Treadle with its `torch` extra.", name="torch"
    )

from treadle.torch.devices import setup
from treadle.torch.learner import Learner

__all__ = ["Learner", "setup"]
