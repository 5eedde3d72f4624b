"""Flax NNX's objects in the inventory. They are the only ones in JAX that change in place."""

from collections.abc import Sequence
from typing import Any

from treadle.core.holders import EmptyHolder, Holder, StateDictHolder
from treadle.core.inspector import HolderFinder, Inspector, LayerParts
from treadle.core.walk import FoundObject
from treadle.jax import nnx


class _NNXInspector(Inspector):
    def layer_parts(self, value: Any) -> LayerParts | None:
        if not nnx.is_node(value):
            return None
        inner = [(f".{name}", v) for name, v in nnx.members(value).items() if nnx.is_node(v)]
        return inner, _attributes(value)

    def holder_finder(self, own: Sequence[Any], tracked: Sequence[Any]) -> HolderFinder:
        saved = {id(v) for each in tracked if nnx.is_node(each) for _, v in nnx.nodes(each)}

        def find(found: FoundObject) -> Holder | None:
            value = found.value
            if not nnx.is_node(value):
                return None
            if nnx.is_a(value, "State"):
                return EmptyHolder(value)
            if not nnx.is_a(value, "Variable"):
                return _NodeHolder(value, in_model=True)
            is_metric = nnx.is_a(found.owner, "Metric")
            if is_metric and id(value) in saved:
                return EmptyHolder(value)
            kind = StateDictHolder if is_metric else _VariableHolder
            return kind(value, nnx.NodeVariables(value), saves_weights=id(value) not in saved)

        return find

    def stateful(self, value: Any) -> Any:
        has_own = hasattr(type(value), "state_dict")
        return nnx.NodeVariables(value) if nnx.is_node(value) and not has_own else None


class _NodeHolder(Holder):
    """A node's plain attributes, such as the flags that `eval()` sets."""

    is_layer = True

    def values(self) -> dict[str, Any]:
        return _attributes(self.target)


class _VariableHolder(StateDictHolder):
    """A validation must not change what is trained. Statistics and generators are put back."""

    def is_trained(self, name: str) -> bool:
        return nnx.is_a(self.target, "Param", "OptState")

    def is_buffer(self, name: str) -> bool:
        return True


def _attributes(node: Any) -> dict[str, Any]:
    return {name: item for name, item in nnx.members(node).items() if not nnx.is_node(item)}


INSPECTOR = _NNXInspector()
