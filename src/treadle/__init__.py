"""Treadle: one training loop that can be killed at any moment and ends with the same bits."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle._api import *  # noqa: F403
else:
    # The names load at their first use, so that commands which only read start without the loop.

    def __getattr__(name: str) -> object:
        # `from treadle import submodule` asks here first.
        if name.isidentifier() and importlib.util.find_spec(f"treadle.{name}") is not None:
            raise AttributeError(f"treadle.{name} is not loaded. Write `import treadle.{name}`.")
        public = importlib.import_module("treadle._api")
        if name not in (*public.__all__, "__all__"):
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        module = importlib.import_module(public.LATE.get(name, public.__name__))
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted(__getattr__("__all__"))
