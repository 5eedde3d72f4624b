"""A learner's arrays on their way into a checkpoint, and back."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from treadle import frameworks
from treadle.errors import UsageError
from treadle.frameworks import Unread
from treadle.jax.layout import Arrays
from treadle.jax.memory import Carried, Memory, Weights
from treadle.jax.placement import copied
from treadle.learner import State
from treadle.learner_checks import check_same_kind, differences, misfit


def settings_of(memory: Memory) -> dict[str, Any]:
    """The starting settings, from a memory that has made no step."""
    params = memory.params
    shapes = zip(params.names, params.shapes, strict=True)
    return {
        "learner": "JAX",
        **memory.rule.settings(memory.optimizer.tree(memory.carried.optimizer)),
        "ema": memory.ema,
        "dtype": sorted({dtype.name for dtype in params.dtypes}),
        **{f"shape of {name}": list(shape) for name, shape in shapes},
    }


def fingerprints(memory: Memory) -> dict[str, str]:
    """A text for each frozen parameter, which holds until other weights are loaded."""
    if memory.placement.spread:
        return {}
    names, params = memory.params.names, memory.carried.params
    return {
        names[place]: hashlib.sha256(np.asarray(params[place]).tobytes()).hexdigest()
        for place in sorted(memory.frozen)
    }


def stored(memory: Memory, frozen: Mapping[str, str]) -> State:
    carried = memory.carried
    # The averages are saved as the model's weights, and a frozen parameter is its own average.
    moving = [
        (name, param, average)
        for name, param, average in zip(
            memory.params.names, carried.params, carried.average, strict=False
        )
        if name not in frozen
    ]
    rest = {
        "optimizer": memory.optimizer.named(carried.optimizer),
        "diagnostics": carried.diagnostics,
        "training": {name: param for name, param, _ in moving},
        "wide": {name: mean for name, param, mean in moving if mean.dtype != param.dtype},
    }
    return State(memory.named(memory.averaged()), rest, frozen)


def read(memory: Memory, weights: Mapping[str, Any]) -> Weights:
    """Stored weights, with the types and the sharding of the learner's own."""
    own = memory.named(memory.training())
    if problems := differences(weights, own):
        raise misfit(problems)
    arrays, count = [_like(weights[name], own[name]) for name in own], len(memory.params.names)
    return Weights(arrays[:count], arrays[count:])


def restore(
    memory: Memory, state: State, settings: Mapping[str, Any], own_settings: Mapping[str, Any]
) -> None:
    check_same_kind(settings, own_settings)
    (params, buffers), rest = read(memory, state.weights), state.rest
    average = memory.first_average(params)
    for place, name in enumerate(memory.params.names):
        if name in rest["training"]:
            params[place] = _like(rest["training"][name], params[place])
        if average and place in memory.frozen:
            (average[place],) = memory.first_average([params[place]])
        elif average and name in rest["wide"]:
            average[place] = _like(rest["wide"][name], average[place])
    optimizer = _optimizer_state(memory, rest["optimizer"])
    if settings != own_settings:
        first = memory.rule.init(memory.params.tree(memory.carried.params))
        overruled = memory.rule.overruled(memory.optimizer.tree(optimizer), first, settings)
        optimizer = memory.placement.adopt(memory.optimizer.arrays(overruled))
    diagnostics = memory.first_diagnostics(params, rest["diagnostics"])
    memory.carried = Carried(params, buffers, optimizer, average, diagnostics)


def _optimizer_state(memory: Memory, arrays: Mapping[str, Any]) -> Arrays:
    own = memory.optimizer.named(memory.carried.optimizer)
    if problems := differences(arrays, own):
        raise UsageError(
            f"The stored state is of another optimizer: {problems[0]}. Put the optimizer "
            "back, or use a new directory with start_from=treadle.weights(path)."
        )
    return [_like(arrays[name], array) for name, array in own.items()]


def _like(saved: Any, own: jax.Array) -> jax.Array:
    """A copy of `saved` with the type and sharding of `own`. Only this process's part is read."""
    if isinstance(saved, jax.Array) and not saved.is_fully_addressable:
        return saved.copy()
    whole = None if isinstance(saved, Unread) else frameworks.to_numpy(saved)

    def part(index: Any) -> Any:
        if whole is not None:
            return np.array(whole[index], own.dtype)
        ranges = [range(length)[axis] for axis, length in zip(index, own.shape, strict=True)]
        box = saved.region([each.start for each in ranges], [len(each) for each in ranges])
        return np.array(frameworks.to_numpy(box), own.dtype)

    return copied(jax.make_array_from_callback(own.shape, own.sharding, part))
