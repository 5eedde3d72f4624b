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
        api = vars(importlib.import_module("treadle._api"))
        public = {each: value for each, value in api.items() if not each.startswith("_")}
        globals().update(public, __all__=sorted(public))
        if name not in globals():
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted(__getattr__("__all__"))
