"""A learner's arrays on their way into a checkpoint, and back."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from treadle.core import frameworks
from treadle.core.frameworks import LazyArray
from treadle.errors import UsageError
from treadle.jax.layout import Arrays
from treadle.jax.sharding import copied
from treadle.jax.state import Carried, Memory, Weights
from treadle.learners.checks import differences, misfit
from treadle.learners.protocol import State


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
    weights, training = memory.named(memory.averaged()), memory.named(memory.training())
    averages = zip(training, carried.average, strict=False)
    rest = {
        "optimizer": memory.optimizer.named(carried.optimizer),
        "diagnostics": carried.diagnostics,
        "training": {name: own for name, own in training.items() if own is not weights[name]},
        "wide": {
            name: mean
            for name, mean in averages
            if mean.dtype != weights[name].dtype and name not in frozen
        },
    }
    return State(weights, rest, frozen)


def read(memory: Memory, weights: Mapping[str, Any]) -> Weights:
    """Stored weights, with the types and the sharding of the learner's own."""
    own = memory.named(memory.training())
    if problems := differences(weights, own):
        raise misfit(problems)
    arrays, count = [_like(weights[name], own[name]) for name in own], len(memory.params.names)
    return Weights(arrays[:count], arrays[count:])


def restore(memory: Memory, state: State) -> None:
    weights, rest = memory.named(read(memory, state.weights)), state.rest
    averages = zip(weights, memory.first_average([*weights.values()]), strict=False)
    average = [
        _like(rest["wide"][name], mean) if name in rest["wide"] else mean for name, mean in averages
    ]
    training = [
        _like(rest["training"][name], array) if name in rest["training"] else array
        for name, array in weights.items()
    ]
    params, buffers = training[: len(memory.params.names)], training[len(memory.params.names) :]
    for place in memory.frozen if average else ():
        (average[place],) = memory.first_average([params[place]])
    optimizer = _optimizer_state(memory, rest["optimizer"])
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
    whole = None if isinstance(saved, LazyArray) else frameworks.to_numpy(saved)

    def part(index: Any) -> Any:
        if whole is not None:
            return np.array(whole[index], own.dtype)
        ranges = [range(length)[axis] for axis, length in zip(index, own.shape, strict=True)]
        box = saved.region([each.start for each in ranges], [len(each) for each in ranges])
        return np.array(frameworks.to_numpy(box), own.dtype)

    return copied(jax.make_array_from_callback(own.shape, own.sharding, part))
