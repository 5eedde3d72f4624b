"""What Optax keeps only in its functions' closures.

If a version of Optax keeps it elsewhere, less is found and nothing fails.
"""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp

_INNER_STATES = ("inner_state", "inner_opt_state", "base_optimizer_state", "fast_state")


def opened(fn: Any) -> tuple[str, dict[str, Any]]:
    """What made one of Optax's functions, as in "scale_by_adam", and the variables that it kept.

    Both are empty for anything else.
    """
    if inspect.ismethod(fn) and type(fn.__self__).__module__.startswith("optax."):
        return type(fn.__self__).__name__, vars(fn.__self__)
    if not (inspect.isfunction(fn) and (fn.__module__ or "").startswith("optax.")):
        return "", {}
    variables = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A variable that was never assigned.
            variables[name] = cell.cell_contents
    return fn.__qualname__.partition(".")[0], variables


def is_transformation(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("init", "update"))


def parts(update: Any, before: Any, after: Any) -> Iterator[tuple[Any, Any, Any]]:
    """For each member of a state: the update function that owns it or None, and its two values."""
    maker, variables = _unwrapped(update)
    if hasattr(after, "inner_states"):
        for group, masked in after.inner_states.items():
            own = getattr(variables.get("transforms", {}).get(group), "update", None)
            yield own, before.inner_states[group].inner_state, masked.inner_state
    elif hasattr(after, "_fields"):
        inner = [each.update for each in variables.values() if is_transformation(each)]
        for name in after._fields:
            own = inner[0] if len(inner) == 1 and name in _INNER_STATES else None
            yield own, getattr(before, name), getattr(after, name)
    elif isinstance(after, Mapping):
        named = dict(variables.get("transforms", ())) if maker == "named_chain" else {}
        for name in named or after:
            yield getattr(named.get(name), "update", None), before[name], after[name]
    elif isinstance(after, tuple | list):
        updates = variables.get("update_fns") or [None] * len(after)
        yield from zip(updates, before, after, strict=False)


def scale(update: Any, state: Any) -> Any:
    """What `optax.scale` or `optax.scale_by_schedule` multiplies by in this state, else 1."""
    maker, variables = _unwrapped(update)
    if maker == "scale" and "step_size" in variables:
        return jnp.max(jnp.abs(variables["step_size"]))
    if maker == "scale_by_schedule" and "step_size_fn" in variables:
        return jnp.max(jnp.abs(variables["step_size_fn"](state.count)))
    return 1


def _unwrapped(update: Any) -> tuple[str, dict[str, Any]]:
    maker, variables = opened(update)
    if maker == "with_extra_args_support" and "tx" in variables:
        return _unwrapped(variables["tx"].update)
    return maker, variables
