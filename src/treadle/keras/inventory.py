"""Keras's objects in the inventory. Its learner saves those that it uses itself."""

from collections.abc import Sequence
from typing import Any

import keras

from treadle.core.holders import EmptyHolder, Holder, StateDictHolder
from treadle.core.inspector import HolderFinder, Inspector, LayerParts
from treadle.core.walk import FoundObject, attributes, is_users
from treadle.keras import _compat, adapter


class _KerasInspector(Inspector):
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
        return adapter.stateful(value)

    def script_seed(self) -> int | None:
        return _compat.script_seed()


class _KerasHolder(StateDictHolder):
    """A model or an optimizer that a plain function trains."""

    def is_trained(self, name: str) -> bool:
        return not isinstance(self.target, keras.metrics.Metric)


def _is_keras(value: Any) -> bool:
    kinds = type(value).__mro__
    is_container = isinstance(value, dict | list | set)
    return not is_container and any(str(kind.__module__).startswith("keras.") for kind in kinds)


INSPECTOR = _KerasInspector()
