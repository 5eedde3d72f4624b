"""Treadle for Hugging Face's Transformers and PEFT."""

import importlib.util

if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
    raise ModuleNotFoundError(
        "treadle.hf needs PyTorch and Transformers. Install Treadle with its `hf` extra.",
        name="transformers",
    )

from treadle.hf.generation import generate, generating
from treadle.hf.learner import Learner
from treadle.hf.models import forward

__all__ = ["Learner", "forward", "generate", "generating"]
