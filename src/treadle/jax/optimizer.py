"""An Optax optimizer as the update rule."""

import contextlib
import inspect
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from treadle.errors import UsageError
from treadle.jax.layout import Arrays, Layout, path_name
from treadle.jax.rule import Rule

_RATE = "learning_rate"


class Optax(Rule):
    def __init__(self, optimizer: Any) -> None:
        # Imported here, because a program that only has JAX loaded need not have Optax.
        import optax

        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise UsageError(
                f"The optimizer must be one of Optax's, as in optax.adam(1e-3), not a "
                f"{type(optimizer).__name__}. Write Learner(params, optimizer, loss_fn)."
            )
        self._optimizer = optimizer
        self._add = optax.apply_updates
        self._takes_loss = isinstance(optimizer, optax.GradientTransformationExtraArgs)

    def init(self, params: Any) -> Any:
        return self._optimizer.init(params)

    def apply(self, gradient: Any, state: Any, params: Any, loss: Any) -> tuple[Any, Any]:
        updates, state = self._update(gradient, state, params, loss)
        return self._add(params, updates), state

    def frozen(self, state: Any, params: Any) -> set[int]:
        # However `set_to_zero` is wrapped, its update is a constant in the traced program.
        layout = Layout("The optimizer's state", state)

        def updates(params: Any, arrays: Arrays, loss: Any) -> Any:
            return self._update(params, layout.tree(arrays), params, loss)[0]

        jaxpr = jax.make_jaxpr(updates)(params, layout.arrays(state), np.float32(0)).jaxpr
        filled = {
            equation.outvars[0]: equation.invars[0]
            for equation in jaxpr.eqns
            if equation.primitive.name == "broadcast_in_dim"
        }
        if len(jaxpr.outvars) != len(jax.tree.leaves(params)):
            return set()
        values = (out if isinstance(out, Literal) else filled.get(out) for out in jaxpr.outvars)
        return {n for n, v in enumerate(values) if isinstance(v, Literal) and not np.any(v.val)}

    def _update(self, gradient: Any, state: Any, params: Any, loss: Any) -> tuple[Any, Any]:
        extra = {"value": loss} if self._takes_loss else {}
        try:
            updates, state = self._optimizer.update(gradient, state, params, **extra)
        except TypeError as error:
            if "required keyword-only" not in str(error):
                raise
            raise UsageError(
                "An optimizer gets the gradient, the parameters and the loss's value, so one with "
                f"a line search is not supported: {error}. For L-BFGS, pass linesearch=None."
            ) from error
        return updates, state

    def rate(self, before: Any, after: Any) -> Any:
        rates = [value for _, name, value in _injected(after) if name == _RATE]
        return jnp.max(jnp.stack([jnp.max(rate) for rate in rates])) if rates else None

    def settings(self, state: Any) -> dict[str, Any]:
        injected = {_setting(path, name): _number(v) for path, name, v in _injected(state)}
        found: dict[str, Any] = {}
        for name, value in _enclosed(self._optimizer.update, set()):
            while name in found:
                name += "'"
            found[name] = value
        return found | injected

    def overruled(self, stored: Any, first: Any, settings: Mapping[str, Any]) -> Any:
        def choose(path: Any, old: Any, new: Any) -> Any:
            if not _has_injected(old):
                return old
            values = dict(old.hyperparams)
            for name, value in new.hyperparams.items():
                if settings.get(_setting(path_name(path), name)) != _number(value):
                    values[name] = value
            return old._replace(hyperparams=values)

        return jax.tree.map_with_path(choose, stored, first, is_leaf=_has_injected)


def _has_injected(node: Any) -> bool:
    return isinstance(node, tuple) and isinstance(getattr(node, "hyperparams", None), dict)


def _injected(state: Any) -> Iterator[tuple[str, str, Any]]:
    """The path, name and value of each setting that `inject_hyperparams` keeps in the state."""
    for path, node in jax.tree.leaves_with_path(state, is_leaf=_has_injected):
        for name, value in node.hyperparams.items() if _has_injected(node) else ():
            yield path_name(path), name, value


def _setting(path: str, name: str) -> str:
    return f"{name} of {path}" if path else name


def _number(value: Any) -> Any:
    """As it was written: 0.1 in 32 bits is 0.1, not 0.10000000149."""
    array = np.asarray(value)
    return array.tolist() if array.ndim or array.dtype.kind == "b" else float(str(array))


def _enclosed(value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The numbers that Optax's functions close over, which is where it keeps its settings.

    If a version of Optax keeps them elsewhere, fewer changes are noticed and nothing fails.
    """
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _enclosed(item, seen)
    elif inspect.ismethod(value) and type(value.__self__).__module__.startswith("optax."):
        yield from _variables(type(value.__self__).__name__, vars(value.__self__), seen)
    elif type(value).__name__ == "WrappedSchedule":
        yield from _enclosed(vars(value), seen)
    elif inspect.isfunction(value) and value.__module__.startswith("optax."):
        maker = value.__qualname__.partition(".")[0]
        yield from _variables(maker, _closure(value), seen)


def _closure(fn: Any) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A variable that was never assigned.
            variables[name] = cell.cell_contents
    return variables


def _variables(maker: str, variables: Mapping[str, Any], seen: set[int]) -> Iterator[Any]:
    for name, value in sorted(variables.items()):
        if (maker, name) == ("scale", "step_size") and np.ndim(value) == 0:
            yield _RATE, abs(_number(value))
        elif isinstance(value, numbers.Real):
            yield f"{name} of {maker}", value if isinstance(value, int) else float(value)
        elif (maker, name) == ("scale_by_schedule", "step_size_fn"):
            yield _RATE, abs(_number(jnp.max(value(jnp.zeros((), jnp.int32)))))
            yield from _enclosed(value, seen)
        else:
            yield from _enclosed(value, seen)
