"""A model's weights, named by their place in it."""

import hashlib
import re
from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from treadle.core import frameworks
from treadle.core.distributed import Group
from treadle.errors import UsageError
from treadle.learners.checks import differences, misfit


class Weights:
    """A name is like `layers.2.kernel`. Keras's own depend on how many layers were made before.

    `buffers` are the weights that a forward pass may change, such as BatchNorm's statistics.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._layers = model, model._flatten_layers()
        self._may_grow = not is_built(model)
        self.all = named_weights(model)
        self.classify()

    def classify(self) -> None:
        """Find which are trained and which are frozen now."""
        trainable = set(map(id, self._model.trainable_weights))
        learnable = {id(v) for layer in self._layers for v in layer._trainable_variables}
        self.trainable = {name: v for name, v in self.all.items() if id(v) in trainable}
        rest = {name: v for name, v in self.all.items() if id(v) not in trainable}
        self.frozen = {name: v for name, v in rest.items() if id(v) in learnable}
        self.buffers = {name: v for name, v in rest.items() if id(v) not in learnable}
        for name, variable in self.trainable.items():
            if variable.overwrite_with_gradient:
                raise UsageError(
                    f"float8 training is not supported: {name} has overwrite_with_gradient. Use "
                    "the mixed_bfloat16 or mixed_float16 policy."
                )

    def refrozen(self) -> bool:
        """Whether a weight has been frozen or unfrozen since."""
        return set(map(id, self._model.trainable_weights)) != set(map(id, self.trainable.values()))

    def latecomers(self) -> list[str]:
        """The paths of the weights that have been made since."""
        if not self._may_grow:
            return []
        known = set(map(id, self.all.values()))
        return [variable.path for variable in self._model.weights if id(variable) not in known]

    def settings(self) -> dict[str, Any]:
        return {
            **{f"shape of {name}": list(variable.shape) for name, variable in self.all.items()},
            "dtype": sorted({variable.dtype for variable in self.all.values()}),
            "frozen weights": summary(self.frozen),
        }

    def agree(self, group: Group) -> None:
        """Take the main process's weights, for a script that did not seed its initial ones."""
        if group.size > 1:
            arrays = on_host(self.all)
            if len(set(group.gather(tuple(map(fingerprint, arrays.values()))))) > 1:
                self.load(group.from_main(lambda: arrays))

    def load(self, stored: Mapping[str, Any]) -> None:
        load(self._model, self.all, stored)


def load(model: Any, variables: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """Assign all of a model's weights."""
    if problems := differences(stored, variables):
        raise misfit(problems)
    # These compute with copies of their weights. New copies have the model compiled again.
    copying = [
        (layer, layer.get_weights())
        for layer in model._flatten_layers()
        if isinstance(layer, keras.layers.Normalization) and layer.built
    ]
    assign(variables, stored)
    for layer, before in copying:
        if not all(map(np.array_equal, before, layer.get_weights())):
            layer.finalize_state()


def summary(names: Collection[str]) -> str:
    """A short text that changes when the names do."""
    checksum = hashlib.sha256("\n".join(names).encode()).hexdigest()[:8]
    return f"{len(names)} ({checksum})" if names else "none"


def is_built(model: Any) -> bool:
    return all(layer.built for layer in model._flatten_layers())


def named_layers(model: Any) -> dict[str, Any]:
    """The model and each layer in it once, by the prefix of its weights' names."""
    found: dict[int, tuple[str, Any]] = {}

    def visit(layer: Any, prefix: str) -> None:
        if id(layer) not in found:
            found[id(layer)] = (prefix, layer)
            for place, each in enumerate(sublayers(layer)):
                visit(each, f"{prefix}layers.{place}.")

    visit(model, "")
    return dict(found.values())


def sublayers(layer: Any) -> list[Any]:
    listed = [*layer.layers, *layer._layers] if isinstance(layer, keras.Model) else layer._layers
    unique = {id(each): each for each in listed}.values()
    return [each for each in unique if not isinstance(each, keras.layers.InputLayer)]


def named_weights(model: Any) -> dict[str, Any]:
    found: dict[int, tuple[str, Any]] = {}
    for prefix, layer in named_layers(model).items():
        own = [*layer._trainable_variables, *layer._non_trainable_variables]
        names = [re.sub(r"^variable_\d+$", "variable", v.name).replace(".", "_") for v in own]
        for place, (name, variable) in enumerate(zip(names, own, strict=True)):
            shared = names.count(name) > 1 or name == "layers"
            full = f"{prefix}{name}_{place}" if shared else prefix + name
            found.setdefault(id(variable), (full, variable))
    return dict(found.values())


def values(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The back end's own arrays."""
    return {name: variable.value for name, variable in variables.items()}


def on_host(variables: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """NumPy arrays, which every back end reads. They may share memory with the variables."""
    return {name: to_numpy(variable.value) for name, variable in variables.items()}


def copied(variables: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    return {name: array.copy() for name, array in on_host(variables).items()}


def to_numpy(value: Any) -> NDArray[Any]:
    # NumPy can look into the memory of the others' arrays, where an adapter would copy it.
    owner = frameworks.owner(value)
    array = owner.to_numpy(value) if owner and owner.NAME == "torch" else np.asarray(value)
    # NumPy has no bfloat16 of its own, and float32 holds every such number.
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def assign(variables: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    for name in variables.keys() & stored.keys():
        # A copy, because JAX may take over the memory and later write to it.
        variables[name].assign(to_numpy(stored[name]).copy())


def fingerprint(array: NDArray[Any]) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).data).hexdigest()
