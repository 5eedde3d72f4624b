"""A compiled model's settings, under labels that do not depend on Keras's made-up names."""

import functools
import hashlib
import inspect
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import keras
import numpy as np

from treadle.keras import _compat
from treadle.keras.model import is_built, named_layers, sublayers
from treadle.keras.optimizer import rate_holder, settings_of

_Labelled = Iterator[tuple[str, Any]]

_MOST_ITEMS, _DEEPEST = 16, 8

# What is drawn, made up or tied to a machine, and what a graph of layers says again.
_LEFT_OUT = re.compile(
    r"(.*_)?(seed|name|dtype|device|verbose|path|dir|file)s?|(input|output)_layers|build_.*"
)


def describe(model: Any) -> dict[str, Any]:
    """The layers' types and constructor settings, and the losses'."""
    with warnings.catch_warnings():
        # Keras warns of what it could not load again, such as a lambda.
        warnings.simplefilter("ignore")
        found = dict([*_of_layer(model, ""), *_of_losses(model)])
    names = {layer.name for layer in named_layers(model).values()}
    return {
        label: value
        for label, value in found.items()
        if label.startswith(("type of", "loss", "activation"))
        or not (isinstance(value, str) and value in names)
    }


def describe_compiled(model: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What tells one call of `compile`, which had these `arguments`, from another."""
    metrics = keras.tree.flatten([arguments["metrics"], arguments["weighted_metrics"]])
    parts = {f"metric {index}": metric for index, metric in enumerate(metrics)}
    if not isinstance(rate := rate_holder(model.optimizer), keras.Variable):
        parts["schedule"] = rate
    found = settings_of(model.optimizer, {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for label, part in parts.items():
            found |= dict(_flat(label, part, layers=True))
        return found | dict(_of_losses(model))


def _of_layer(layer: Any, number: str) -> _Labelled:
    kind = type(layer)
    place = f"layer {number}" if number else "the model"
    graph = kind.__module__.startswith("keras.") and isinstance(layer, keras.Model)
    # What a library's layer is made of may change with the library.
    opened = graph or not _is_installed(kind)
    yield f"type of {place}", kind.__name__
    for name, value in ({} if graph else _arguments(layer)).items():
        for label, setting in _flat(name, value, layers=not opened):
            yield f"{label} of {place} ({kind.__name__})", setting
    if opened:
        parts = layer.layers if graph else sublayers(layer)
        parts = [each for each in parts if not isinstance(each, keras.layers.InputLayer)]
        if graph or is_built(layer):
            yield f"number of layers in {place}", len(parts)
        for index, each in enumerate(parts):
            yield from _of_layer(each, f"{number}.{index}".lstrip("."))


def _of_losses(model: Any) -> _Labelled:
    losses = keras.tree.flatten(model.loss)
    yield "number of losses", sum(loss is not None for loss in losses)
    for index, loss in enumerate(losses):
        with suppress(ValueError):
            loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        place = f"loss {index}" if len(losses) > 1 else "loss"
        for label, setting in _flat("", loss, layers=True):
            yield (f"{label.lstrip('.')} of {place}" if label else place), setting
    weights = keras.tree.flatten(_compat.loss_weights(model))
    for index, weight in enumerate(weights if weights != [None] else [1.0] * len(losses)):
        if isinstance(weight, int | float):
            yield f"weight of loss {index}", float(weight)


def _arguments(obj: Any) -> dict[str, Any]:
    """Its config. A user's class may have none, or a partial one, but keeps what it was given."""
    found: dict[str, Any] = {}
    with suppress(Exception):
        found |= obj.get_config()
    for base in type(obj).__mro__:
        if not _is_installed(base) and inspect.isfunction(init := vars(base).get("__init__")):
            own = getattr(obj, "__dict__", {})
            for name in inspect.signature(init).parameters:
                if name in own or f"_{name}" in own:
                    found[name] = own.get(name, own.get(f"_{name}"))
    if isinstance(obj, keras.Model) and isinstance(found.get("layers"), list):
        del found["layers"]
    return {name: value for name, value in found.items() if not _LEFT_OUT.fullmatch(name)}


def _flat(label: str, value: Any, *, layers: bool) -> _Labelled:
    """A value as plain settings. Without `layers`, those in it are described elsewhere."""
    if label.count(".") > _DEEPEST:
        return
    inner: Mapping[Any, Any] = {}
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | int | float | str):
        if value == value and not (isinstance(value, str) and os.sep in value):
            yield label, value
    elif isinstance(value, list | tuple):
        if all(each is None or type(each) in (bool, int, str) for each in value):
            yield from _listed(label, list(value))
        elif len(value) <= _MOST_ITEMS:
            inner = dict(enumerate(value))
    elif isinstance(value, Mapping):
        inner = value
        if "class_name" in value and "config" in value:
            kind, inner = value["class_name"], value["config"]
            if kind == "function":
                kind, inner = inner, {}
            elif kind == "__tuple__":
                yield from _flat(label, inner["value"], layers=layers)
            # The like of a lambda's bytecode, or of an array.
            hidden = not isinstance(inner, Mapping) or str(kind).startswith("__")
            if hidden or ("trainable" in inner and not layers):
                return
            yield from _flat(label, kind, layers=layers)
    elif isinstance(value, functools.partial):
        yield from _flat(label, value.func, layers=layers)
        inner = value.keywords
    elif inspect.isfunction(value):
        yield label, value.__name__
    elif callable(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        known = hasattr(value, "get_config") or not _is_installed(type(value))
        if known and (layers or not isinstance(value, keras.layers.Layer)):
            yield label, type(value).__name__
            inner = _arguments(value)
    for key, item in inner.items():
        if not _LEFT_OUT.fullmatch(str(key)):
            yield from _flat(f"{label}.{key}", item, layers=layers)


def _is_installed(kind: type) -> bool:
    """Whether a class is a library's. Which settings are stored depends on this very rule."""
    top, module = kind.__module__.partition(".")[0], sys.modules.get(kind.__module__)
    known = top in ("keras", "treadle") or top in sys.stdlib_module_names
    return known or bool(re.search(r"(site|dist)-packages", getattr(module, "__file__", "") or ""))


def _listed(label: str, items: list[Any]) -> _Labelled:
    if len(items) > _MOST_ITEMS:
        checksum = hashlib.sha256(repr(items).encode()).hexdigest()[:8]
        yield label, f"{len(items)} items ({checksum})"
    elif not any(isinstance(each, str) and os.sep in each for each in items):
        yield label, items
