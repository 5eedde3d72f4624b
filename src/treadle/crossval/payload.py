"""`train_fold` on its way to a worker, with the settings that it is to run under."""

import functools
import pickle
import sys
from contextlib import ExitStack
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, cast

import cloudpickle

from treadle.crossval import settings
from treadle.crossval.attempt import TrainFold
from treadle.errors import UsageError

Parcel = tuple[bytes, bytes]

_ADVICE = "Make that object inside train_fold, or use jobs=1."


def wrap(train_fold: TrainFold) -> Parcel:
    with ExitStack() as stack:
        if (module := _beyond_reach(train_fold)) is not None:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return pickle.dumps(settings.read()), cloudpickle.dumps(train_fold)
        except (pickle.PicklingError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"train_fold uses something that cannot be sent to another process: {error}. "
                f"{_ADVICE}"
            ) from error


def unwrap(parcel: Parcel) -> TrainFold:
    # The settings come first: without JAX's x64, arrays would be narrowed as they are read.
    settings.apply(pickle.loads(parcel[0]))
    try:
        return cast(TrainFold, pickle.loads(parcel[1]))
    except Exception as error:
        raise UsageError(
            f"train_fold uses something that another process could not load: {error!r}. {_ADVICE}"
        ) from error


def _beyond_reach(fn: Any) -> ModuleType | None:
    """The function's module, if it was loaded from a path of its own, as pytest loads tests."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__module__", None) or "__main__"
    if name == "__main__" or name in cloudpickle.list_registry_pickle_by_value():
        return None
    return None if PathFinder.find_spec(name.partition(".")[0]) else sys.modules.get(name)
