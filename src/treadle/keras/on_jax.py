"""Keras on JAX: the compiled programs of `treadle.jax`, on the arrays in the model's variables."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from treadle import trees
from treadle.errors import UsageError, torn
from treadle.group import Group
from treadle.jax import adapter, joining
from treadle.jax.inputs import inputs_of, key_of
from treadle.jax.memory import Memory, Weights
from treadle.jax.placement import Placement
from treadle.jax.programs import Programs
from treadle.jax.rule import Rule
from treadle.jax.update import Outcome, Skipped
from treadle.keras.batches import unpack
from treadle.keras.engine import Engine
from treadle.keras.optimizer import Optimizer
from treadle.keras.weights import values
from treadle.learner import MicroBatch, Report, Setup, Step, Update, measure
from treadle.metrics.metric import Metric
from treadle.metrics.reducers import Mean
from treadle.seeds import Seeds


class _Rule(Rule):
    """The state is the optimizer's variables by kind and weight, and whether it last clipped."""

    def __init__(self, optimizer: Optimizer, trainable: Mapping[str, Any]) -> None:
        self._optimizer, self._trainable = optimizer, trainable
        alone = {name: v for name, v in optimizer.variables.items() if "/" not in name}
        self.variables = {**optimizer.fields, **alone, "clipped": keras.Variable(0.0)}

    def init(self, params: Any) -> Any:
        return jax.tree.map(lambda variable: variable.value, self.variables)

    def apply(self, gradient: Any, state: Any, params: Any, loss: Any) -> tuple[Any, Any]:
        ordered = [gradient[name] for name in self._trainable]
        with _holding((self._trainable, self.variables), (params, state)):
            if (clipped := self._optimizer.clipped(ordered)) is not None:
                self.variables["clipped"].assign(clipped)
            self._optimizer.apply(ordered)
            return values(self._trainable), self.init(params)

    def rate(self, before: Any, after: Any) -> Any:
        with _holding(self.variables, before):
            return self._optimizer.rate()


def _holding(variables: Any, arrays: Any) -> Any:
    pairs = zip(jax.tree.leaves(variables), jax.tree.leaves(arrays), strict=True)
    return keras.StatelessScope(list(pairs))


class _WithClipped(Mapping[str, Metric]):
    """As an `Outcome`, it waits for the device only when it is read."""

    def __init__(self, outcome: Outcome, clipped: jax.Array) -> None:
        self._outcome, self._clipped = outcome, clipped

    @functools.cached_property
    def _metrics(self) -> dict[str, Metric]:
        more = {} if Skipped(self._outcome) else {"clipped": Mean(float(self._clipped), 1)}
        return {**self._outcome, **more}

    def __getitem__(self, name: str) -> Metric:
        return self._metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)


class OnJax(Engine):
    """Frozen weights and the loss scale are passed as a peer's are, and so are never copied."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model = self.objective.model
        self._eager = model.run_eagerly or not model.jit_compile
        self._evaluations = {
            predict: functools.partial(self._evaluate, predict) for predict in (False, True)
        }
        self._programs: Programs | None = None

    @staticmethod
    def set_up() -> None:
        joining.setup()

    @staticmethod
    def check(model: Any, setup: Setup) -> None:
        try:
            joining.check_group(setup.group)
        except UsageError as error:
            raise UsageError(str(error).replace("treadle.jax.", "treadle.keras.")) from None

    @staticmethod
    def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(fn)

    def start(self, diagnostics: Any, *, predict: bool) -> None:
        self._predict = predict
        self._compile(self.setup)
        memory = self._memory
        watched = memory._first_diagnostics(memory.carried.params, diagnostics)
        memory.carried = memory.carried._replace(diagnostics=watched)
        self._hand_back()

    def _compile(self, setup: Setup) -> Programs:
        weights = self.weights
        rule = _Rule(self.optimizer, weights.trainable)
        self._clipped = rule.variables["clipped"]
        self._variables = [
            jax.tree.leaves(each) for each in (weights.trainable, weights.buffers, rule.variables)
        ]
        trainable, buffers = values(weights.trainable), values(weights.buffers)
        self._memory = Memory(
            trainable, buffers, rule, None, self.diagnostics, lambda _, path: path
        )
        if setup.exact:
            self._memory.move(Placement(self._memory.carried.params, exact=True))
        # Without compiling, every step would count as a new kind of batch.
        setup = replace(setup, note=lambda text: None) if self._eager else setup
        self._programs = Programs(self._memory, self._call, self._train, None, setup)
        return self._programs

    def step(self, step: Step) -> Update:
        assert self._programs is not None
        self._take_up()
        own = [replace(each, data=unpack(each.data)) for each in step.micro_batches]
        with self._compiling():
            reports, (numbers, readings) = self._programs.step(
                replace(step, micro_batches=own), [self._constants()]
            )
        self._hand_back()
        adapter.in_flight.append(numbers)
        outcome = Outcome(numbers, None, self._memory.diagnosed(readings))
        if not self.optimizer.clips:
            return Update(reports, outcome, Skipped(outcome))
        return Update(reports, _WithClipped(outcome, self._clipped.value.copy()), Skipped(outcome))

    def _take_up(self) -> None:
        """Carry on from whatever has been assigned to the variables since the last step."""
        memory = self._memory
        for variables, arrays in zip(self._variables, memory.carried, strict=False):
            for place, variable in enumerate(variables):
                if variable._value is not arrays[place]:
                    (arrays[place],) = memory.placement.adopt([variable._value])
        if memory.carried.params[0].is_deleted():
            raise torn("a step failed after it had given up the old weights' memory")

    def _hand_back(self) -> None:
        for variables, arrays in zip(self._variables, self._memory.carried, strict=False):
            for variable, array in zip(variables, arrays, strict=True):
                variable._value = array

    def _constants(self) -> Weights:
        frozen = [variable._value for variable in self.weights.frozen.values()]
        return Weights(frozen, [] if (scale := self.optimizer.scale()) is None else [scale])

    def _compiling(self) -> AbstractContextManager[object]:
        return jax.disable_jit() if self._eager else nullcontext()

    def measure(
        self, variables: Mapping[str, Any], micro_batch: MicroBatch, seeds: Seeds, *, predict: bool
    ) -> Report:
        # Before the first step the other processes may not be here to be joined.
        programs = self._programs or self._compile(replace(self.setup, group=Group()))
        layouts = (self._memory.params, self._memory.state)
        weights = Weights(*([variables[name]._value for name in each.names] for each in layouts))
        inputs = inputs_of(replace(micro_batch, data=unpack(micro_batch.data)), seeds)
        with self._compiling():
            return programs.evaluator(self._evaluations[predict])(
                weights, [self._constants()], inputs
            )

    def call(self, fn: Callable[[Any], Any], micro_batch: MicroBatch, seeds: Seeds) -> Report:
        def convert(leaf: Any) -> Any:
            numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
            return jnp.asarray(leaf) if numeric else leaf

        return measure(lambda: fn(trees.map_leaves(convert, micro_batch.data)), micro_batch, seeds)[
            1
        ]

    def _call(
        self, fn: Any, own: Weights, peers: Sequence[Weights], batch: Any, words: jax.Array
    ) -> tuple[Any, Any]:
        (frozen, scale), memory = peers[0], self._memory
        rest = dict(zip(self.weights.frozen, frozen, strict=True)) | memory.state.named(own.state)
        word = jax.random.bits(key_of(words), dtype=jnp.uint32)
        seeds = jnp.asarray(self.objective.seeds(0)).at[:, 0].set(word)
        result: tuple[Any, Any] = fn(memory.params.named(own.params), rest, batch, seeds, *scale)
        return result

    def _train(self, trainable: Any, rest: Any, batch: Any, seeds: Any, scale: Any = None) -> Any:
        loss, changed = self.objective.train(trainable, rest, batch, seeds, scale, self._predict)
        return loss, {name: changed.get(name, rest[name]) for name in self.weights.buffers}

    def _evaluate(self, predict: bool, trainable: Any, rest: Any, batch: Any, *more: Any) -> Any:
        return self.objective.evaluate(trainable | rest, batch, more[0], predict), None

    def diagnostics_state(self) -> Any:
        return self._memory.carried.diagnostics


ENGINE = OnJax
