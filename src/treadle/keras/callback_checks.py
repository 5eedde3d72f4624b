"""What a list of Keras's callbacks must be like, and what their code shows that they do."""

import dis
from collections import Counter
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import keras
from keras import callbacks as stock

from treadle.core.walk import is_users, walk
from treadle.errors import UsageError, choices

_RESUMING = (stock.BackupAndRestore, stock.OrbaxCheckpoint)
_OTHER_NAMES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}


def checked(given: Any) -> dict[str, Any]:
    """By names that stay when a callback of another class is added."""
    listed = given.callbacks if isinstance(given, stock.CallbackList) else keras.tree.flatten(given)
    counts, named = Counter[str](), {}
    for each in listed:
        kind = type(each).__name__
        if not isinstance(each, stock.Callback):
            raise UsageError(
                f"callbacks takes instances of keras.callbacks.Callback, not {each!r}. Give a "
                "treadle.Callback to run.add."
            )
        if isinstance(each, _RESUMING):
            raise UsageError(
                f"{kind} is not supported: the run saves and resumes itself. Leave it out, and "
                "pass Run(directory=...)."
            )
        counts[kind] += 1
        named[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = each
    return named


def has_hook(callback: Any, hook: str) -> bool:
    """Whether calling the hook does anything."""

    def function(name: str) -> Any:
        return getattr(method := getattr(callback, name), "__func__", method)

    if function(hook) is stock.ModelCheckpoint.on_train_batch_end:
        return bool(callback.save_freq != "epoch")
    names = (hook, _OTHER_NAMES.get(hook, hook))
    return any(function(name) is not getattr(stock.Callback, name) for name in names)


def _may_add_logs(callback: Any) -> bool:
    """Whether the script's code in it, or any library's but Keras's, may write to a dict."""
    if not is_users(type(callback)) and not type(callback).__module__.startswith("keras."):
        return True
    reached = (found.value for found in walk({"": [type(callback), functions_of(callback)]}))
    codes = [each.__code__ for each in reached if isinstance(each, FunctionType) and is_users(each)]
    return any(
        {"update", "setdefault", "__setitem__"} & set(code.co_names)
        or any(e.opname == "STORE_SUBSCR" or e.argrepr == "|=" for e in dis.get_instructions(code))
        for code in codes
    )


def functions_of(callback: Any) -> dict[str, Any]:
    own = vars(callback).items()
    return {n: v for n, v in own if callable(v) and n[0] != "_" and n != "monitor_op"}


def check_monitors(callbacks: Iterable[Any], names: set[str], prefixes: Iterable[str]) -> None:
    """`names` are the keys of training, and `prefixes` those that validations put before them.

    Keras only warns at each epoch, and the callback then does nothing.
    """
    known = {prefix + name for prefix in ("", *prefixes) for name in names}
    for each in callbacks:
        saver = isinstance(each, stock.ModelCheckpoint)
        keys = names if saver and each.save_freq != "epoch" else known
        watching = isinstance(each, stock.EarlyStopping | stock.ReduceLROnPlateau)
        if _may_add_logs(each):
            return
        if (watching or (saver and each.save_best_only)) and each.monitor not in keys:
            unvalidated = each.monitor.removeprefix("val_") in names
            raise UsageError(
                f"{type(each).__name__} monitors {each.monitor!r}, which its logs will never "
                f"have. {choices(each.monitor, sorted(keys))}"
                + unvalidated
                * " A val_ key needs Run(valid=), and comes at an epoch's end."
            )
        if isinstance(each, stock.ReduceLROnPlateau | stock.LearningRateScheduler):
            known.add("learning_rate")
