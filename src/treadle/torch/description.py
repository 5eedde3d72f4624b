"""A layer's type and constructor settings, which a later launch must share."""

import functools
import inspect
import re
import sys
import types
from typing import Any

from torch import nn

from treadle.core.holders import ABSENT
from treadle.core.walk import is_users

# Constructors' arguments that say where or how fast a layer runs, or how long the run is.
_NO_SETTING = re.compile(
    r"(local_|global_)?rank|world_size|(num_|n_)?(devices?|gpus?|workers|threads|nodes|jobs|epochs)"
    r"|(max|total|train|num_train\w*)_(epochs?|steps|iters)|(run|job|device|gpu)_(id|name)"
    r"|seed|verbose|debug|inplace|name|compile|batch_size|(started|created)\w*"
    r"|\w*(time|timestamp|dir|path|host|version|dtype|cache|checkpoint|checkpointing)"
)


def layer_settings(value: nn.Module) -> dict[str, Any]:
    made: type = type(value)
    kind = _kind(made)
    settings = {"type": kind.__name__, "number of layers": len(value._modules)}
    if issubclass(kind, nn.modules.batchnorm._BatchNorm):
        settings["type"] = "BatchNorm"  # A script may convert it on several processes.
    own = vars(value)
    given = {name: own[name] for name in _arguments(kind) if name in own}
    if type(given.get("config")).__module__.startswith("transformers."):
        given |= {f"config.{k}": v for k, v in vars(given["config"]).items() if k[0] != "_"}
    for name, setting in given.items():
        wanted = not _NO_SETTING.fullmatch(name.removeprefix("config."))
        if wanted and (plain := _as_setting(setting)) is not ABSENT:
            settings[name] = plain
    package = kind.__module__.partition(".")[0]
    if not (is_users(kind) or package == "torch"):
        # Its inside may change with its version, and is then under other names.
        version = getattr(sys.modules.get(package), "__version__", "")
        return {f"{name}@{package} {version}": item for name, item in settings.items()}
    return settings


@functools.lru_cache(maxsize=1024)
def _kind(kind: type) -> type:
    """FSDP2 and parametrizations give a layer a subclass that they make up."""
    made_up = ("torch.distributed.", "torch.nn.utils.parametrize")
    for base in kind.__mro__:
        sharded = base.__name__.startswith("FSDP") and len(base.__bases__) > 1
        if issubclass(base, nn.Module) and not (sharded or base.__module__.startswith(made_up)):
            return base
    return kind


@functools.lru_cache(maxsize=1024)
def _arguments(kind: type) -> list[str]:
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    functions = (inspect.unwrap(fn) for fn in constructors if isinstance(fn, types.FunctionType))
    codes = [fn.__code__ for fn in functions if isinstance(fn, types.FunctionType)]
    return [
        n for code in codes for n in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    ]


def _as_setting(value: Any) -> Any:
    """A number, a word, a stock function's name, or a few numbers. Anything else is `ABSENT`."""
    if value is None or type(value) in (bool, int, float):
        return value
    if type(value) is str:
        return value if re.fullmatch(r"[A-Za-z_-]+\d?", value) else ABSENT
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return value.__name__ if str(value.__module__).startswith("torch") else ABSENT
    short = isinstance(value, list | tuple) and len(value) <= 8
    return [*value] if short and all(type(item) in (int, float) for item in value) else ABSENT
