"""The Keras learner."""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import keras
from keras.src.backend import compute_output_spec

from treadle import learner as core
from treadle import trees
from treadle.arguments import check_callable
from treadle.diagnostics import Diagnostics, checked
from treadle.errors import UsageError
from treadle.keras import batches, divisors
from treadle.keras.backends import engine_class
from treadle.keras.checks import check_model
from treadle.keras.engine import Engine
from treadle.keras.metrics import Metrics
from treadle.keras.objective import Objective
from treadle.keras.optimizer import RATE, Optimizer, check_optimizer, rate_holder, settings_of
from treadle.keras.weights import Weights, assign, copied, fingerprint, is_built, on_host, to_numpy
from treadle.learner import Evaluator, MicroBatch, Report, Setup, State, Step, Update
from treadle.learner_checks import check_same_kind
from treadle.metrics.aggregation import diverted
from treadle.metrics.reducers import Last
from treadle.seeds import Seeds, generators_kept


class Learner(core.Learner):
    """Trains a compiled Keras 3 model with its own loss, optimizer and metrics.

    A batch is `(x, y)`, `(x, y, sample_weight)` or `x`. `predictions` adds the model's outputs to
    replies, as `<set>/predictions`: True for all data, or the names of some, such as `["test"]`.
    With the optimizer's `use_ema`, the averages are what is validated and saved as the model.
    """

    def __init__(
        self,
        model: Any,
        *,
        diagnostics: Diagnostics | None = None,
        predictions: bool | Collection[str] = False,
    ) -> None:
        check_model(model)
        check_optimizer(model.optimizer)
        self.model = model
        self._compiled_with = (model.optimizer, model._loss_tracker)
        self._rate_holder = rate_holder(model.optimizer)
        self._predictions = _checked_predictions(predictions)
        self._diagnostics = checked(diagnostics)
        self._engine_class = engine_class()
        self._metrics = Metrics(model, self._engine_class.compiled, self._build)
        self._setup = core.ALONE
        self._random = random.getstate()
        self._engine: Engine | None = None
        self._inputs: Any = None
        """The outline of the first batch's inputs, from which a later launch builds the model."""
        self._waiting: Mapping[str, Any] = {}
        """Weights for a model that is not built yet."""
        self._started = self._borrowed = self._working = False
        self._settings = {"learner": "keras", **settings_of(model.optimizer)}
        if is_built(model):
            self._settings |= Weights(model).settings()

    def join(self, setup: Setup) -> None:
        self._engine_class.check(self.model, setup)
        self._metrics.join()
        built = self._engine is not None or is_built(self.model)
        self._setup, self._engine, self._started = setup, None, False
        if built:
            self._build(self._inputs).weights.agree(setup.group)

    def _build(self, inputs: Any) -> Engine:
        """The engine. If the model has no weights yet, they are made for inputs of this outline."""
        if self._engine is not None:
            return self._engine
        with generators_kept(), diverted():
            # The initial weights must not depend on what happens first, training or validation.
            random.setstate(self._random)
            if not is_built(self.model):
                compute_output_spec(self.model, batches.symbolic(inputs), training=False)
                if not is_built(self.model) and self.model._call_has_training_arg:
                    compute_output_spec(self.model, batches.symbolic(inputs), training=True)
                check_model(self.model)
                self._engine_class.check(self.model, self._setup)
                self._inputs = inputs
        weights = Weights(self.model)
        if not weights.trainable:
            raise UsageError("The model has no trainable weights. Unfreeze some, and compile it.")
        if self._waiting:
            weights.load(self._waiting)
        objective = Objective(self.model, weights, self._metrics)
        optimizer = Optimizer(self.model.optimizer, weights)
        self._engine = self._engine_class(objective, optimizer, self._diagnostics, self._setup)
        self._waiting = {}
        return self._engine

    def _built_for(self, micro_batch: MicroBatch) -> Engine:
        if self._inputs is None:
            self._inputs = batches.outline(batches.unpack(micro_batch.data)[0])
        return self._build(self._inputs)

    @contextmanager
    def working(self) -> Iterator[None]:
        if self._working:
            yield
            return
        self._working = True
        try:
            with self._engine_class.settings_for(self._setup):
                try:
                    yield
                finally:
                    if self._engine is not None:
                        self._engine.rest()
        finally:
            self._working = False

    def step(self, step: Step) -> Sequence[Update]:
        for micro_batch in step.micro_batches[:1]:
            self._built_for(micro_batch).objective.meet(micro_batch.data)
        if not self._started:
            # The main process always has a micro-batch, and the others may have none.
            engine = self._build(self._setup.group.gather(self._inputs)[0])
            engine.weights.agree(self._setup.group)
            self._start(engine, None)
        engine = self._build(self._inputs)
        self._check_unchanged(engine)
        if step.count > 1:
            divisors.check_reductions(self.model._compile_loss, accumulating=True)
        update = engine.step(step)
        if engine.optimizer.scaling and "grad_norm" in update.metrics:
            scale = engine.optimizer.move_scale(update.metrics["grad_norm"].compute())
            update = replace(update, metrics={**update.metrics, "loss_scale": Last(scale)})
        return [update]

    def _start(self, engine: Engine, diagnostics: Any) -> None:
        engine.optimizer.build()
        engine.start(diagnostics, predict=self._predicts("train"))
        self._started = True

    def _check_compiled_once(self) -> None:
        if (self.model.optimizer, self.model._loss_tracker) != self._compiled_with:
            raise _next_phase("Compiling the model again")

    def _check_unchanged(self, engine: Engine) -> None:
        self._check_compiled_once()
        if engine.weights.refrozen():
            raise _next_phase("Freezing or unfreezing weights")
        if rate_holder(self.model.optimizer) is not self._rate_holder:
            raise _next_phase("Giving the optimizer a new schedule")
        if late := engine.weights.latecomers():
            raise UsageError(
                f"The weight {late[0]} was made after the model was built, and would never be "
                "trained. Build its layer in the model's build method."
            )

    @contextmanager
    def evaluating(self, name: str, fn: Any = None) -> Iterator[Evaluator]:
        if fn is not None:
            check_callable(fn, 2, "fn must be a function: def fn(model, batch): ...")
        shown: dict[str, Any] = {}

        def evaluate(micro_batch: MicroBatch, seeds: Seeds) -> Report:
            engine = self._built_for(micro_batch)
            if not shown:
                shown.update(self._shown(engine))
                if fn is not None:
                    stack.enter_context(self.holding(on_host(shown)))
            if fn is None:
                self._check_compiled_once()
                engine.objective.meet(micro_batch.data)
                return engine.measure(shown, micro_batch, seeds, predict=self._predicts(name))
            engine.objective.generators.seed(seeds.derive("forward", micro_batch.position))
            return engine.call(lambda batch: fn(self.model, batch), micro_batch, seeds)

        with ExitStack() as stack:
            yield evaluate

    def _shown(self, engine: Engine) -> dict[str, Any]:
        """The variables that stand for the weights outside training: their averages, if any."""
        return engine.weights.all | ({} if self._borrowed else dict(engine.optimizer.averages()))

    def _predicts(self, name: str) -> bool:
        wanted = self._predictions
        return wanted if isinstance(wanted, bool) else name in wanted

    def learning_rate(self) -> float | None:
        return float(to_numpy(keras.ops.convert_to_tensor(self.model.optimizer.learning_rate)))

    def settings(self) -> dict[str, Any]:
        return self._settings

    def environment(self) -> dict[str, Any]:
        return {
            "keras": keras.__version__,
            "Keras back end": keras.config.backend(),
            "dtype policy": self.model.dtype_policy.name,
            "jit_compile": bool(self.model.jit_compile),
            "run_eagerly": bool(self.model.run_eagerly),
        }

    def snapshot(self) -> State:
        if (engine := self._engine) is None:
            return State({name: to_numpy(value) for name, value in self._waiting.items()})
        shown, own = self._shown(engine), engine.weights.all
        weights, watched = on_host(shown), self._started and engine.diagnostics_state()
        rest = {
            "inputs": self._inputs,
            "unaveraged": on_host({name: v for name, v in own.items() if shown[name] is not v}),
            "optimizer": on_host(engine.optimizer.variables),
            "scaling": on_host(engine.optimizer.scaling),
            "diagnostics": trees.map_leaves(to_numpy, watched) if watched else None,
        }
        frozen = {name: fingerprint(weights[name]) for name in engine.weights.frozen}
        return State(weights, rest, frozen)

    def restore(self, state: State, settings: Mapping[str, Any]) -> None:
        check_same_kind(settings, self._settings)
        rest = state.rest
        if rest is not None and self._inputs is None:
            self._inputs = rest["inputs"]
        engine = self._engine if self._inputs is None else self._build(self._inputs)
        if engine is None or rest is None or not rest["optimizer"]:
            # It was saved before the first step, so only its weights can differ from a new run's.
            if state.weights:
                self.load_weights(state.weights)
            return
        engine.weights.load({**state.weights, **rest["unaveraged"]})
        engine.optimizer.build()
        moments = dict(rest["optimizer"])
        if settings[RATE] != self._settings[RATE]:
            moments.pop("learning_rate", None)
        engine.optimizer.restore(moments, rest["scaling"])
        self._start(engine, rest["diagnostics"])

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        if self._engine is not None:
            self._engine.weights.load(weights)
        elif is_built(self.model):
            Weights(self.model).load(weights)
        else:
            self._waiting = weights

    @contextmanager
    def holding(self, weights: Mapping[str, Any]) -> Iterator[None]:
        engine = self._build(self._inputs)
        generators = engine.objective.generators.variables
        own, states, before = copied(engine.weights.all), copied(generators), self._borrowed
        try:
            engine.weights.load(weights)
            self._borrowed = True
            yield
        finally:
            engine.weights.load(own)
            assign(generators, states)
            self._borrowed = before


def _next_phase(what: str) -> UsageError:
    return UsageError(
        f"{what} is not supported within a run. Make a new Learner and a new Run, in a new "
        "directory, for the next phase."
    )


def _checked_predictions(given: Any) -> bool | frozenset[str]:
    if isinstance(given, bool):
        return given
    names = [given] if isinstance(given, str) else given
    listed = isinstance(names, list | tuple | set | frozenset)
    if not listed or not all(isinstance(name, str) for name in names):
        raise UsageError(
            f"predictions must be True, False or names of data such as ['test'], not {given!r}."
        )
    return frozenset(names)
