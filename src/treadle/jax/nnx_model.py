"""A Flax NNX module as a model. This file is imported only if the script has imported NNX."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx

from treadle.errors import UsageError
from treadle.jax import jaxprs
from treadle.jax.model import ModuleModel, ModuleState
from treadle.jax.modes import Mode, Path, label
from treadle.jax.nnx import is_a
from treadle.jax.pytrees import is_key

_FLAGS = ("deterministic", "use_running_average")


def is_module(value: Any) -> bool:
    return isinstance(value, nnx.Module)


class NNXModel(ModuleModel):
    """Floating-point `Param`s are the parameters, and the optimizer gets those that match `wrt`."""

    switch = "{0}.train()"

    def __init__(self, *, stateful: bool, wrt: Any = None) -> None:
        super().__init__(stateful=stateful)
        self._wrt = wrt
        self._graph: Any = None

    def split(self, model: Any, state: Any) -> tuple[Any, Any]:
        if any(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(nnx.state(model))):
            model = nnx.with_vars(model, ref=False, allow_duplicates=True)
        modules = self.layers(model)
        chosen = nnx.filterlib.to_predicate(nnx.Any(nnx.Param, self._wrt))

        def is_parameter(path: Path, value: Any) -> bool:
            # An array beside the modules, in a dict of them, is a parameter as in any pytree.
            inside = any(path[:length] in modules for length in range(len(path)))
            loose = not (inside or isinstance(value, nnx.Variable))
            return (loose or chosen(path, value)) and all(map(_is_float, jax.tree.leaves(value)))

        parts: Any = nnx.split(model, is_parameter, ...)
        self._graph, params, rest = parts
        return params, ModuleState(rest, state)

    def trained(self, params: Any) -> Any:
        return params if self._wrt is None else nnx.filter_state(params, self._wrt)

    def merge(self, params: Any, state: Any, key: Any = None, *, training: bool = True) -> Any:
        def fresh(value: Any) -> Any:
            seeded = key is not None and isinstance(value, nnx.RngKey)
            return jax.tree.map(lambda leaf: _folded(leaf, key) if seeded else leaf, value)

        if key is not None and self._wrt is not None:
            own, fixed = nnx.split_state(params, self._wrt, ...)
            params = nnx.merge_state(own, jax.lax.stop_gradient(fixed))
        trees = jax.tree.map(fresh, (params, state.own), is_leaf=_is_variable)
        model = nnx.merge(self._graph, *trees)
        for path, layer in self.layers(model).items():
            if not training or path in self._switched:
                _set_mode(layer, training=training)
            else:
                for name in _FLAGS:  # Flax leaves it to a view to fill these in.
                    if vars(layer).get(name, False) is None:
                        setattr(layer, name, False)
        if is_module(model) and (
            not training or self._switched >= self.modes(model).keys() > set()
        ):
            _call_own(model, "train" if training else "eval")
        return model

    def visible(self, state: Any) -> Any:
        return state.given if self.stateful else state.own

    def layers(self, model: Any) -> dict[Path, Any]:
        return {path: node for path, node in nnx.iter_graph(model) if is_module(node)}

    def mode_of(self, layer: Any) -> Mode | None:
        own = vars(layer)
        if not (flags := [own[name] for name in _FLAGS if name in own]):
            return None
        rate = own.get("rate", own.get("dropout_rate"))
        return Mode(type(layer), all(flags), matters=not isinstance(rate, int | float) or rate != 0)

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
        if not training:
            return super().call(fn, params, state, batch, key, training=False)

        def passed(model: Any) -> tuple[Any, Any]:
            own = jax.tree.map(lambda leaf: leaf, state)  # The function may change it in place.
            return self._apply(fn, model, own, batch, key)

        def after(passes: int) -> Any:
            model = self.merge(params, state, key)
            for _ in range(passes):
                passed(model)
            return model

        model = self.merge(params, state, key)
        numbers, paths = self._numbers(model), _by_path(params).keys()
        first = {
            at: jax.tree.leaves(v) for at, v in _by_path(nnx.state(model)).items() if at in paths
        }
        result, given = passed(model)
        now, old = _by_path(nnx.state(model)), _by_path(state.own)
        self._check_parameters(model, first, lambda: after(1))
        if (once := self._numbers(model)).items() - numbers.items():
            _check_counts(once, jaxprs.trace(lambda: self._numbers(after(2))).pattern[0])
        for path in now.keys() - old.keys() - paths:
            _check_new(path, now[path])
        own = {path: _next(value, now.get(path)) for path, value in old.items()}
        return result, self._kept(nnx.from_flat_state(own), given)

    def _apply(self, *arguments: Any) -> tuple[Any, Any]:
        try:
            return super()._apply(*arguments)
        except errors.TraceContextError as error:
            error.add_note(
                "loss_fn is compiled, and can change only the module that it is given. Draw from "
                "nnx.Rngs(key), and report in treadle.Loss(loss, metrics={...})."
            )
            raise

    def _numbers(self, model: Any) -> dict[Path, Any]:
        return {
            (*path, name): value
            for path, layer in self.layers(model).items()
            for name, value in vars(layer).items()
            if type(value) in (int, float)
        }

    def _check_parameters(self, model: Any, old: dict[Path, Any], again: Callable[[], Any]) -> None:
        # These two compute a weight from a parameter, and leave it in the parameter's place.
        norms = "WeightNorm", "SpectralNorm"
        spared = [path for path, layer in self.layers(model).items() if is_a(layer, *norms)]
        now = _by_path(nnx.state(model))
        replaced = [
            path
            for path in old
            if path in now
            and [*map(id, jax.tree.leaves(now[path]))] != [*map(id, old[path])]
            and not any(path[: len(layer)] == layer for layer in spared)
        ]
        if not replaced:
            return

        # Flax's scan, vmap and jit hand back new arrays for what they have left alone.
        def arrays() -> list[Any]:
            found = _by_path(nnx.state(again()))
            return [jax.tree.leaves(found[path])[0] for path in replaced]

        jaxpr = jaxprs.trace(arrays).jaxpr.jaxpr
        for path, array in zip(replaced, jaxpr.outvars, strict=False):
            if jaxprs.is_computed(jaxpr, array):
                raise UsageError(
                    f"loss_fn changes the parameter {label(path)}, which only the optimizer may "
                    "do. Make it an nnx.Variable if it needs no gradient. Otherwise compute with "
                    "a changed copy, or constrain it in the optimizer."
                )


def _is_variable(value: Any) -> bool:
    return isinstance(value, nnx.Variable)


def _is_float(leaf: Any) -> bool:
    numeric = isinstance(leaf, jax.Array | np.ndarray | np.generic | float)
    return numeric and not is_key(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def _by_path(state: Any) -> dict[Path, Any]:
    return dict(nnx.to_flat_state(state))


def _folded(own: jax.Array, key: jax.Array) -> jax.Array:
    """A stream's keys for one micro-batch. The derivation is part of the stored format."""
    if own.ndim:
        return jax.vmap(_folded, (0, None))(own, key)
    first, second = jax.random.key_data(key)
    return jax.random.fold_in(jax.random.fold_in(own, first), second)


def _set_mode(layer: Any, *, training: bool) -> None:
    flags = dict.fromkeys(_FLAGS, not training)
    for name in flags.keys() & vars(layer).keys():
        setattr(layer, name, flags[name])
    if hasattr(type(layer), "set_view"):
        taken = inspect.signature(layer.set_view).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
        if wanted := {name: flag for name, flag in flags.items() if takes_any or name in taken}:
            layer.set_view(**wanted)


def _call_own(model: Any, name: str) -> None:
    """A model's own `train` or `eval` may set more than Flax's, or be about something else."""
    method = getattr(type(model), name)
    try:
        inspect.signature(method).bind(model)
    except TypeError:
        return
    method(model)


def _next(old: Any, new: Any) -> Any:
    """What a variable holds in the next pass. Generators are seeded anew, so they stay."""
    if new is None or isinstance(old, nnx.RngState):
        return old
    # `sow` adds to a tuple in every pass.
    shapes = [[*map(jnp.shape, jax.tree.leaves(each))] for each in (old, new)]
    return old if isinstance(old, nnx.Intermediate) and shapes[0] != shapes[1] else new


def _check_new(path: Path, value: Any) -> None:
    passing = nnx.Intermediate, nnx.Perturbation, nnx.Cache, nnx.RngState
    if _is_variable(value) and not isinstance(value, passing):
        raise UsageError(
            f"loss_fn adds {label(path)} ({type(value).__name__}) to the model, which would be "
            "made again in every pass. Make it in __init__, or call the model once before the "
            "Learner is made. For a value of one pass, use nnx.Intermediate."
        )


def _check_counts(once: dict[Path, Any], twice: dict[Path, Any]) -> None:
    for path in once.keys() & twice.keys():
        if once[path] != twice[path]:
            raise UsageError(
                f"loss_fn changes {label(path)} in every pass, and a Python number is compiled in. "
                f"Hold it in a variable: self.{path[-1]} = nnx.Variable(jnp.array(...))."
            )
