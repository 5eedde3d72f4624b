"""A file's `sinks`. They come from a fixed list, so that a file runs no code but its task."""

from collections.abc import Callable
from typing import Any, Literal

from treadle.errors import UsageError, choices
from treadle.sinks.console import Console
from treadle.sinks.trackers.mlflow import MLflow
from treadle.sinks.trackers.tensorboard import TensorBoard
from treadle.sinks.trackers.wandb import WandB
from treadle.tasks.checking import arguments, checked


def _console(
    format: Literal["auto", "bar", "lines", "json", "none"] = "auto", every: int | None = None
) -> Console:
    return Console(format, every=every)


def _tensorboard(directory: str | None = None) -> TensorBoard:
    return TensorBoard(directory)


def _wandb(
    project: str | None = None,
    name: str | None = None,
    entity: str | None = None,
    group: str | None = None,
    tags: list[str] | None = None,
    mode: Literal["online", "offline", "disabled"] | None = None,
    timeout: float = 30,
) -> WandB:
    """Not all of `wandb.init`'s options: its `settings` can name a program."""
    options: dict[str, Any] = {"entity": entity, "group": group, "tags": tags, "mode": mode}
    return WandB(project, name=name, timeout=timeout, **{k: v for k, v in options.items() if v})


_SINKS: dict[str, Callable[..., Any]] = {
    "console": _console,
    "tensorboard": _tensorboard,
    "mlflow": MLflow,
    "wandb": _wandb,
}


def make_sinks(given: Any, trial: str | None) -> list[Any]:
    """A sweep's `trial` adds its name to a sink's folder or name, which all would else share."""
    made = []
    for each in given if isinstance(given, list) else [given]:
        named = each if isinstance(each, dict) else {checked(each, str, "A sink"): None}
        for name, options in named.items():
            if (make := _SINKS.get(name.lower())) is None:
                raise UsageError(f"sinks has no sink {str(name)!r}. {choices(name, _SINKS)}")
            checked(options, dict[str, Any] | None, path := f"sinks.{name}")
            found = arguments(options if isinstance(options, dict) else {}, make, path)
            for key in ("directory", "name"):
                if trial and found.get(key):
                    found[key] += f"/{trial}"
            made.append(make(**found))
    return made
