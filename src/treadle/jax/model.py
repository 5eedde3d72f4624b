"""What the script calls its model, as the two trees of arrays that a step works with."""

from collections.abc import Callable, Collection
from typing import Any

import jax

from treadle.jax import modes
from treadle.jax.modes import Mode, Path
from treadle.jax.pytrees import JaxArrays


class Model:
    """A plain pytree, which is its own parameters. Subclasses take a library's modules apart.

    It keeps no array, so that the script can free its own.
    """

    prefix = "state."
    """What goes before the path of a part of the state, in its stored name."""
    switch = ""
    """The code that puts the part `{0}` in training mode."""

    def __init__(self, *, stateful: bool) -> None:
        self.stateful = stateful
        """Whether the script has a `state=` of its own."""
        self._switched: set[Path] = set()
        self._refusals: dict[int, str] = {}

    def split(self, model: Any, state: Any) -> tuple[Any, Any]:
        """The parameters, and all other arrays. Called once, first."""
        return model, state

    def merge(self, params: Any, state: Any, key: Any = None, *, training: bool = True) -> Any:
        """The model for these arrays. With a `key`, its own generators are seeded from that."""
        return params

    def visible(self, state: Any) -> Any:
        """What `learner.state` shows, which is the script's own state if it has one."""
        return state

    def trained(self, params: Any) -> Any:
        """The part of the parameters that the optimizer is given."""
        return params

    def layers(self, model: Any) -> dict[Path, Any]:
        """The modules in a model, by path."""
        return {}

    def mode_of(self, layer: Any) -> Mode | None:
        return None

    def choose_modes(self, params: Any, state: Any, frozen: Collection[int]) -> None:
        """Decide which layers `merge` switches to training. `frozen` are places among `params`."""
        model = self.merge(params, state)
        if found := self.modes(model):
            leaves = enumerate(jax.tree.leaves_with_path(params))
            trained = {plain_path(path): place not in frozen for place, (path, _) in leaves}
            parts = self.layers(model).keys() - {()}
            self._switched, unclear = modes.chosen(found, parts, trained)
            for part in reversed(unclear):
                own, problem = modes.inside(part, trained), modes.refusal(part, found, self.switch)
                self._refusals |= {n: problem for n, path in enumerate(trained) if own.get(path)}

    def guarded(self, params: JaxArrays) -> JaxArrays:
        """Traced: a part whose mode is unclear may go on in it only if the loss freezes it."""
        return [
            modes.without_gradient(array, self._refusals[n]) if n in self._refusals else array
            for n, array in enumerate(params)
        ]

    def modes(self, model: Any) -> dict[Path, Mode]:
        found = ((path, self.mode_of(layer)) for path, layer in self.layers(model).items())
        return {path: mode for path, mode in found if mode is not None}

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
        """Traced: a user's function's result, and the new state if there is one to keep."""
        result, own = self._apply(
            fn, self.merge(params, state, key, training=training), state, batch, key
        )
        return result, own if training else None

    def _apply(
        self, fn: Callable[..., Any], model: Any, state: Any, batch: Any, key: jax.Array
    ) -> tuple[Any, Any]:
        """The result, and the script's own new state if it gave one."""
        if not self.stateful:
            return fn(model, batch, key), None
        result = fn(model, self.visible(state), batch, key)
        paired = isinstance(result, tuple) and len(result) == 2
        return (result[0], result[1]) if paired else (result, None)


class ModuleModel(Model):
    """Its state is a pair: the module's other arrays, and the script's own state."""

    prefix = ""

    def _kept(self, own: Any, given: Any) -> Any:
        """None tells the step that the function did not return the script's state."""
        return None if self.stateful and given is None else ModuleState(own, given)


@jax.tree_util.register_pytree_with_keys_class
class ModuleState:
    """A module's arrays are named by their path in it, and the script's by `state` and theirs."""

    def __init__(self, own: Any, given: Any) -> None:
        self.own, self.given = own, given

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        key = jax.tree_util.GetAttrKey
        return [(key(""), self.own), (key("state"), self.given)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "ModuleState":
        return cls(*children)


def plain_path(path: Any) -> Path:
    """One of JAX's paths, as names and indices."""
    return tuple(
        next(getattr(key, name) for name in ("name", "idx", "key") if hasattr(key, name))
        for key in path
    )
