"""The arrays that a learner carries from step to step, and their way into a checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treadle import frameworks
from treadle.diagnostics import Diagnostics
from treadle.errors import UsageError
from treadle.frameworks import Unread
from treadle.jax.layout import Arrays, Layout
from treadle.jax.placement import Placement
from treadle.jax.rule import Rule
from treadle.learner import State
from treadle.learner_checks import misfit
from treadle.metrics.metric import Metric


class Carried(NamedTuple):
    """All that an update changes. It is given the old arrays' memory for the new ones."""

    params: Arrays
    state: Arrays
    optimizer: Arrays
    average: Arrays
    diagnostics: Any


class Weights(NamedTuple):
    """What a pass reads."""

    params: Arrays
    state: Arrays


class Memory:
    """`name(kind, path)` is the name of a leaf of the "params" or the "state"."""

    def __init__(
        self,
        params: Any,
        state: Any,
        rule: Rule,
        ema: float | None,
        diagnostics: Diagnostics | None,
        name: Callable[[str, str], str],
    ) -> None:
        self.rule, self.ema, self.diagnostics = rule, ema, diagnostics
        self.params = Layout("params", params, lambda path: name("params", path))
        self.state = Layout("The state", state, lambda path: name("state", path))
        _check_params(self.params, self.state, params)
        weights = Weights(self.params.arrays(params), self.state.arrays(state))
        self.start(weights, Placement(weights.params, exact=False))

    def start(self, weights: Weights, placement: Placement) -> None:
        """Begin with copies of these weights, and all else fresh."""
        self.placement = placement
        params = placement.adopt(weights.params)
        first = self.rule.init(self.params.tree(params))
        self.optimizer = Layout("The optimizer's state", first)
        self.carried = Carried(
            params,
            placement.adopt(weights.state),
            placement.adopt(self.optimizer.arrays(first)),
            self._first_average(params),
            self._first_diagnostics(params, None),
        )
        shapes = zip(self.params.names, self.params.shapes, strict=True)
        self.settings = {
            "learner": "JAX",
            **self.rule.settings(first),
            "ema": self.ema,
            "dtype": sorted({dtype.name for dtype in self.params.dtypes}),
            **{f"shape of {name}": list(shape) for name, shape in shapes},
        }

    def move(self, placement: Placement) -> None:
        self.placement, self.carried = placement, placement.adopt(self.carried)

    def _first_diagnostics(self, params: Arrays, stored: Any) -> Any:
        if self.diagnostics is None:
            return None
        named, stored = self.params.named(params), frameworks.read_whole(stored)
        return self.placement.adopt(self.diagnostics.init(named, stored, accumulating=True))

    def diagnosed(self, readings: jax.Array | None) -> Mapping[str, Metric]:
        if self.diagnostics is None or readings is None:
            return {}
        return self.diagnostics.report(self.carried.diagnostics, readings)

    def _first_average(self, params: Arrays) -> Arrays:
        if self.ema is None:
            return []
        # In 16 bits, a small step towards the weight would round to nothing.
        return [p.astype(jnp.promote_types(p.dtype, jnp.float32)).copy() for p in params]

    def training(self) -> Weights:
        return Weights(self.carried.params, self.carried.state)

    def averaged(self) -> Weights:
        """The weights that are validated and exported."""
        if self.ema is None:
            return self.training()
        pairs = zip(self.carried.average, self.params.dtypes, strict=True)
        return Weights([average.astype(dtype) for average, dtype in pairs], self.carried.state)

    def stored(self) -> State:
        carried, weights = self.carried, self.averaged()
        averages = self.params.named(carried.average) if carried.average else {}
        rest = {
            "optimizer": self.optimizer.named(carried.optimizer),
            "diagnostics": carried.diagnostics,
            # The averages are saved as the model's weights.
            "training": self.params.named(carried.params) if averages else {},
            "wide": {
                name: average
                for (name, average), param in zip(averages.items(), carried.params, strict=False)
                if average.dtype != param.dtype
            },
        }
        return State(self.params.named(weights.params) | self.state.named(weights.state), rest)

    def read(self, stored: Mapping[str, Any]) -> Weights:
        """Stored weights, with the types and the sharding of the learner's own."""
        own = self.params.named(self.carried.params) | self.state.named(self.carried.state)
        if problems := _differences(stored, own):
            raise misfit(problems)
        arrays = [_like(stored[name], array) for name, array in own.items()]
        return Weights(arrays[: len(self.params.names)], arrays[len(self.params.names) :])

    def restore(self, state: State, settings: Mapping[str, Any]) -> None:
        if settings.get("learner") != self.settings["learner"]:
            raise UsageError(
                f"The checkpoint is of a {settings.get('learner')} learner. To take only its "
                "weights, write start_from=treadle.weights(path)."
            )
        weights, rest = self.read(state.weights), state.rest
        params, average = weights.params, self._first_average(weights.params)
        if rest["training"]:
            params = [_like(rest["training"][n], p) for n, p in self.params.named(params).items()]
        for place, name in enumerate(self.params.names if average else ()):
            if name in rest["wide"]:
                average[place] = _like(rest["wide"][name], average[place])
        optimizer = self._optimizer_state(rest["optimizer"], settings)
        diagnostics = self._first_diagnostics(params, rest["diagnostics"])
        self.carried = Carried(params, weights.state, optimizer, average, diagnostics)

    def _optimizer_state(self, stored: Mapping[str, Any], settings: Mapping[str, Any]) -> Arrays:
        own = self.optimizer.named(self.carried.optimizer)
        if problems := _differences(stored, own):
            raise UsageError(
                f"The stored state is of another optimizer: {problems[0]}. Put the optimizer "
                "back, or use a new directory with start_from=treadle.weights(path)."
            )
        arrays = [_like(stored[name], array) for name, array in own.items()]
        if settings == self.settings:
            return arrays
        first = self.rule.init(self.params.tree(self.carried.params))
        state = self.rule.overruled(self.optimizer.tree(arrays), first, settings)
        return self.placement.adopt(self.optimizer.arrays(state))


def _check_params(params: Layout, state: Layout, given: Any) -> None:
    if not params.names or len(params.names) != len(jax.tree.leaves(given)):
        raise UsageError(
            f"params must be a pytree of arrays only, and this {type(given).__name__} is not. "
            "Split them from the model, as model.init(key, x)['params'] or nnx.split(model) does."
        )
    for name, dtype in zip(params.names, params.dtypes, strict=True):
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise UsageError(
                f"The parameter {name} is of type {dtype}, which has no gradient. Make it a "
                "float, or move it to state=."
            )
        if name in state.names:
            raise UsageError(f"A parameter and a part of the state are both {name!r}. Rename one.")


def _differences(stored: Mapping[str, Any], own: Mapping[str, jax.Array]) -> list[str]:
    problems = [f"{name} is not stored" for name in own if name not in stored]
    problems += [f"{name} is only in what is stored" for name in stored if name not in own]
    return problems + [
        f"the shape of {name} was {list(stored[name].shape)} and is now {list(array.shape)}"
        for name, array in own.items()
        if name in stored and tuple(stored[name].shape) != array.shape
    ]


def _like(stored: Any, own: jax.Array) -> jax.Array:
    """A copy of `stored` with the type and sharding of `own`. Only this process's part is read."""
    if isinstance(stored, jax.Array) and not stored.is_fully_addressable:
        return stored.copy()
    whole = None if isinstance(stored, Unread) else frameworks.to_numpy(stored)

    def part(index: Any) -> Any:
        if whole is not None:
            return np.array(whole[index], own.dtype)
        ranges = [range(length)[axis] for axis, length in zip(index, own.shape, strict=True)]
        box = stored.region([each.start for each in ranges], [len(each) for each in ranges])
        return np.array(frameworks.to_numpy(box), own.dtype)

    # The copy is in JAX's own memory, which it can give to a step.
    return jax.make_array_from_callback(own.shape, own.sharding, part).copy()
