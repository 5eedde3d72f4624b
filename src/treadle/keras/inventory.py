"""Keras's objects in the inventory and in `run.track`. Its learner saves those that it uses itself.

Keras makes many variables only at the first step, which a resumed run has yet to take. Their stored
values wait until then.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from treadle.core.holders import EmptyHolder, Holder, StateDictHolder
from treadle.core.inspector import HolderFinder, Inspector, LayerParts
from treadle.core.seeds import generators_kept
from treadle.core.walk import FoundObject, attributes, is_users
from treadle.errors import UsageError
from treadle.keras import _compat, adapter
from treadle.keras.model import load, named_layers, named_weights, on_host, to_numpy


class _KerasInspector(Inspector):
    script_seed = staticmethod(_compat.script_seed)

    def layer_parts(self, value: Any) -> LayerParts | None:
        if not _is_keras(value):
            return None
        # Keras's private attributes hold made-up names, which differ from launch to launch.
        own = attributes(value).items() if is_users(type(value)) else ()
        layers = [(f".{i}", layer) for i, layer in enumerate(_compat.child_layers(value))]
        return layers, {name: item for name, item in own if not name.startswith("_")}

    def layer_settings(self, value: Any) -> dict[str, Any] | None:
        return {} if _is_keras(value) else None

    def holder_finder(self, own: Sequence[Any], tracked: Sequence[Any]) -> HolderFinder:
        def find(found: FoundObject) -> Holder | None:
            if not _is_keras(found.value):
                return None
            by_function = found.root.rpartition(".")[2] == "fn" and not _is_keras(found.owner)
            keeper = self.stateful(found.value) if by_function else None
            return EmptyHolder(found.value) if keeper is None else _KerasHolder(found.value, keeper)

        return find

    def stateful(self, value: Any) -> Any:
        if not _compat.IS_KERAS_3:
            return None
        if isinstance(value, keras.layers.Layer):
            return _TrackedLayer(value)
        if isinstance(value, keras.optimizers.Optimizer):
            return _TrackedOptimizer(value)
        if isinstance(value, keras.metrics.Metric):
            return _TrackedVariables(lambda: value.variables)
        if isinstance(value, keras.random.SeedGenerator):
            return _TrackedVariables(lambda: [value.state])
        return _TrackedVariables(lambda: [value]) if isinstance(value, keras.Variable) else None


class _KerasHolder(StateDictHolder):
    """A model or an optimizer that a plain function trains."""

    def is_trained(self, name: str) -> bool:
        return not isinstance(self.target, keras.metrics.Metric)


def _is_keras(value: Any) -> bool:
    kinds = type(value).__mro__
    is_container = isinstance(value, dict | list | set | keras.utils.Sequence)
    return not is_container and any(str(kind.__module__).startswith("keras.") for kind in kinds)


class _TrackedVariables:
    """Variables by their order."""

    def __init__(self, listed: Callable[[], Sequence[Any]]) -> None:
        self._listed = listed

    def state_dict(self) -> dict[str, Any]:
        return {"variables": [to_numpy(variable.value) for variable in self._listed()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        variables, stored = self._listed(), state["variables"]
        now, before = ([list(each.shape) for each in side] for side in (variables, stored))
        if now != before:
            raise UsageError(
                f"A tracked Keras object had variables of the shapes {before}, and now has {now}. "
                "Build it as it was before you call run.track, or use a new directory."
            )
        for variable, array in zip(variables, stored, strict=True):
            variable.assign(array.copy())


class _TrackedOptimizer(_TrackedVariables):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(lambda: optimizer.variables)
        self._optimizer = optimizer
        self._pending: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        stored = list(self._pending)
        if not stored:
            return super().state_dict()
        for place, variable in self._early():
            stored[place] = to_numpy(variable.value)
        return {"variables": stored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizer, stored = self._optimizer, state["variables"]
        if optimizer.built or len(stored) == len(optimizer.variables):
            super().load_state_dict(state)
            return
        self._pending = stored
        for place, variable in self._early():
            variable.assign(stored[place].copy())

        def build(variables: Any) -> None:
            del vars(optimizer)["build"]
            with adapter.eagerly():
                waiting, self._pending = self.state_dict(), []
                optimizer.build(variables)
                _TrackedVariables.load_state_dict(self, waiting)

        vars(optimizer)["build"] = build

    def _early(self) -> list[tuple[int, Any]]:
        """The count and the rate, which a handler may use before the build, with their places."""
        optimizer = self._optimizer
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            # Its own come first, and the build adds the scale and its counter to them.
            inner = optimizer.inner_optimizer.variables
            return list(enumerate(inner, start=len(optimizer.variables) - len(inner) + 2))
        return list(enumerate(optimizer.variables))


class _TrackedLayer:
    """A layer or a model, with the optimizer and the metrics that it was compiled with."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._generators = _TrackedVariables(self._seeds)
        self._metrics = _TrackedVariables(lambda: layer.metrics_variables)
        self._tracking = functools.cache(_TrackedOptimizer)
        self._pending: dict[str, Any] | None = None
        """The state of metrics that are not built yet."""

    def _seeds(self) -> list[Any]:
        layers = named_layers(self._layer).values()
        return [generator.state for each in layers for generator in _compat.seed_generators(each)]

    def state_dict(self) -> dict[str, Any]:
        layer, weights = self._layer, named_weights(self._layer)
        state: dict[str, Any] = {
            "shapes": {name: _shapes(each) for name, each in named_layers(layer).items()},
            "weights": on_host(weights),
            "generators": self._generators.state_dict(),
            "metrics": self._pending or self._metrics.state_dict(),
        }
        optimizer = getattr(layer, "optimizer", None)
        if isinstance(optimizer, keras.optimizers.Optimizer):
            names = {id(variable): name for name, variable in weights.items()}
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            state["optimized"] = [names.get(id(v)) for v in _compat.learnable_variables(inner)]
            state["optimizer"] = self._tracking(optimizer).state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        layer = self._layer
        with generators_kept():
            for name, each in named_layers(layer).items():
                if not each.built and (shapes := state["shapes"].get(name)):
                    each.build_from_config(shapes)
        if not state["weights"] and not any(state["shapes"].values()):
            return  # It was saved before it was built.
        weights = named_weights(layer)
        load(layer, weights, state["weights"])
        self._generators.load_state_dict(state["generators"])
        if "optimizer" in state and (optimizer := getattr(layer, "optimizer", None)) is not None:
            names = state["optimized"]
            if names and None not in names and not optimizer.built:
                optimizer.build([weights[name] for name in names])
            if names or not optimizer.built:
                self._tracking(optimizer).load_state_dict(state["optimizer"])
        stored, present = len(state["metrics"]["variables"]), len(layer.metrics_variables)
        if stored == present:
            self._metrics.load_state_dict(state["metrics"])
        elif stored > present and getattr(layer, "compiled", False):
            self._await_metrics(state["metrics"])

    def _await_metrics(self, stored: dict[str, Any]) -> None:
        """Compiled metrics are built from a batch, and add up batches until they are reset."""
        model, self._pending = self._layer, stored
        methods = ("train_on_batch", "test_on_batch", "reset_metrics")

        def first_call(method: str, *arguments: Any, **options: Any) -> Any:
            for name in methods:
                del vars(model)[name]
            self._pending = None
            if method != "reset_metrics":
                keys = ("x", "y", "sample_weight")
                given = dict(zip(keys, arguments, strict=False)) | options
                with generators_kept():
                    _compat.build_for_batch(model, data_batch=tuple(map(given.get, keys)))
                self._metrics.load_state_dict(stored)
            return getattr(model, method)(*arguments, **options)

        vars(model).update({name: functools.partial(first_call, name) for name in methods})


def _shapes(layer: Any) -> Any:
    """What the layer was built for, in plain containers."""
    return _plain(layer.get_build_config()) if layer.built else None


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if hasattr(value, "items"):
        return {key: _plain(item) for key, item in value.items()}
    if not hasattr(value, "__len__"):
        return None  # A symbolic size.
    return (list if isinstance(value, list) else tuple)(map(_plain, value))


INSPECTOR = _KerasInspector()
