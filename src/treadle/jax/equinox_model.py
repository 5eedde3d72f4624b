"""An Equinox module as a model. This file is imported only if the script has imported Equinox."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from treadle.errors import UsageError
from treadle.jax.model import ModuleModel, ModuleState, plain_path
from treadle.jax.modes import Mode, Path


def is_module(value: Any) -> bool:
    return isinstance(value, eqx.Module)


def _is_state(value: Any) -> bool:
    return isinstance(value, eqx.nn.State)


class EquinoxModel(ModuleModel):
    """Floating-point arrays are trained. Other arrays are stored, and all else is compiled in."""

    switch = "eqx.nn.inference_mode({0}, value=False) and eqx.tree_at"

    def split(self, model: Any, state: Any) -> tuple[Any, Any]:
        if any(map(_is_state, jax.tree.leaves(model, _is_state))):
            raise UsageError(
                "An eqx.nn.State is among the parameters, where it would be trained. Write "
                "model, state = eqx.nn.make_with_state(...)(...), and pass state=state."
            )
        params, rest = eqx.partition(model, eqx.is_inexact_array)
        arrays, self._static = eqx.partition(rest, eqx.is_array)
        return params, ModuleState(arrays, state)

    def merge(self, params: Any, state: Any, key: Any = None, *, training: bool = True) -> Any:
        def in_mode(path: Any, leaf: Any) -> Any:
            *layer, name = plain_path(path)
            if name != "inference" or not isinstance(leaf, bool):
                return leaf
            return not training or (leaf and tuple(layer) not in self._switched)

        return eqx.combine(params, state.own, jax.tree.map_with_path(in_mode, self._static))

    def visible(self, state: Any) -> Any:
        return state.given

    def layers(self, model: Any) -> dict[Path, Any]:
        found = {(): model} if is_module(model) else {}
        below = jax.tree.leaves_with_path(model, lambda v: v is not model and is_module(v))
        for path, child in below:
            if is_module(child):
                found |= {plain_path(path) + rest: v for rest, v in self.layers(child).items()}
        return found

    def mode_of(self, layer: Any) -> Mode | None:
        flag = vars(layer).get("inference")
        if not isinstance(flag, bool):
            return None
        rate = vars(layer).get("p")
        return Mode(type(layer), flag, matters=not isinstance(rate, int | float) or rate != 0)

    def call(
        self,
        fn: Callable[..., Any],
        params: Any,
        state: Any,
        batch: Any,
        key: jax.Array,
        *,
        training: bool,
    ) -> tuple[Any, Any]:
        result, given = super().call(fn, params, state, batch, key, training=training)
        return result, self._kept(state.own, given) if training else None
