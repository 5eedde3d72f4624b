"""The Keras learner."""

import math
import random
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import keras
from keras.src.backend import compute_output_spec

from treadle.core import trees
from treadle.core.arguments import check_callable
from treadle.core.seeds import Seeds, generators_kept
from treadle.diagnostics import Diagnostics, checked
from treadle.errors import UsageError
from treadle.keras import averages, batches
from treadle.keras.attributes import Attributes
from treadle.keras.backends import engine_class
from treadle.keras.checks import check_model
from treadle.keras.description import describe
from treadle.keras.engine import Engine
from treadle.keras.metrics import Metrics
from treadle.keras.objective import Objective
from treadle.keras.optimizer import (
    RATE,
    Optimizer,
    check_optimizer,
    constant_rate,
    rate_holder,
    settings_of,
)
from treadle.keras.weights import Weights, assign, copied, fingerprint, is_built, on_host, to_numpy
from treadle.learners import protocol as core
from treadle.learners.checks import check_same_kind
from treadle.learners.protocol import Evaluator, MicroBatch, Report, Setup, State, Step, Update
from treadle.metrics.aggregation import divert_logs
from treadle.metrics.reducers import Last

_MANY_CHANGES = 16

# By optimizer: the rate that the script gave it, and the one that a run left it with.
_rates: "weakref.WeakKeyDictionary[Any, tuple[Any, Any]]" = weakref.WeakKeyDictionary()


class Learner(core.Learner):
    """Trains a compiled Keras 3 model with its own loss, optimizer and metrics.

    A batch is `(x, y)`, `(x, y, sample_weight)` or `x`. `predictions` adds the model's outputs to
    replies, as `<set>/predictions`: True for all data, or the names of some, such as `["test"]`.
    With the optimizer's `use_ema`, the averages are what is validated and saved as the model,
    and what the model holds after a `fit` that finished.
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
        self._batch: Any = None
        """The outline of the first training batch."""
        self._waiting: Mapping[str, Any] = {}
        """Weights for a model that is not built yet."""
        self._watched: Any = None
        """The diagnostics' state, until the engine has started."""
        self._started = self._borrowed = self._working = False
        self._steps = 0
        self._peers: list[Learner] = []
        self._describe()

    def _describe(self) -> None:
        """Note what the script has handed over, before any handler changes it."""
        model, optimizer = self.model, self.model.optimizer
        self._attributes = Attributes(model)
        self._traced_for: list[int] | None = None
        self._surveyed_for: list[int] | None = None
        self._started_for = (0, 0)
        """The attributes' versions when the passes, their survey and the update were last made."""
        self._settings: dict[str, Any] = {"learner": "keras"}
        self._settings["dtype policy"] = model.dtype_policy.name
        with generators_kept(), self._attributes.as_given():
            weights = Weights(model) if is_built(model) else None
            self._settings |= settings_of(optimizer, weights.all if weights else {})
            self._settings |= (weights.settings() if weights else {}) | describe(model)
        if (rate := constant_rate(optimizer)) is not None:
            given, left = _rates.get(optimizer, (None, None))
            self._settings[RATE] = given if rate == left else rate

    def _remember(self) -> None:
        """A notebook may hand the model to a new learner, which must tell these from edits."""
        self._attributes.remember()
        if RATE in self._settings:
            optimizer = self._compiled_with[0]
            _rates[optimizer] = (self._settings[RATE], constant_rate(optimizer))

    def join(self, setup: Setup) -> None:
        self._engine_class.check(self.model, setup)
        self._metrics.join()
        self._describe()
        self._peers = [peer for peer in setup.peers if isinstance(peer, Learner)]
        built = self._engine is not None or is_built(self.model)
        self._setup, self._engine, self._started, self._watched = setup, None, False, None
        if built:
            self._check_trainable()
            self._build(self._inputs).weights.agree(setup.group)

    def _build(self, inputs: Any) -> Engine:
        """The engine. If the model has no weights yet, they are made for inputs of this outline."""
        if self._engine is not None:
            return self._engine
        with generators_kept(), divert_logs(), self._attributes.kept():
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
        if self._waiting:
            weights.load(self._waiting)
        objective = Objective(
            self.model, weights, self._metrics, self._attributes, exact=self._setup.exact
        )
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
            with self._engine_class.settings_for(self._setup), self._unaveraged():
                try:
                    yield
                finally:
                    if self._engine is not None:
                        self._engine.rest()
        finally:
            self._working = False
            self._remember()

    def finished(self) -> None:
        if self._engine is not None:
            averages.show(self._compiled_with[0], self._engine.weights.all, self._averages())

    @contextmanager
    def _unaveraged(self) -> Iterator[None]:
        """Undo `finished` inside the block, and for good if training goes on there."""
        optimizer, steps = self._compiled_with[0], self._steps
        shown = set() if self._borrowed else averages.put_back(optimizer)
        try:
            yield
        finally:
            if shown and steps == self._steps and self._engine is not None:
                weights = self._engine.weights.all
                again = {n: v for n, v in self._averages().items() if id(weights[n]) in shown}
                averages.show(optimizer, weights, again)

    def _averages(self) -> Mapping[str, Any]:
        """The variables that stand for some weights outside training."""
        return {} if self._borrowed or self._engine is None else self._engine.optimizer.averages()

    def step(self, step: Step) -> Sequence[Update]:
        self._steps += 1
        engine = self._ready_for(step)
        engine.objective.sums.begin(step)
        engine.objective.ran = False
        try:
            update = engine.step(step)
        finally:
            if engine.objective.ran:
                self._attributes.note_passes()
        if self._attributes.moving and self._setup.group.size > 1:
            now = self._attributes.read()
            moved = {key: now[key] for key in self._attributes.moving if key in now}
            self._attributes.share(self._setup.group.from_main(lambda: moved))
        if engine.optimizer.scaling and "grad_norm" in update.metrics:
            scale = engine.optimizer.move_scale(update.metrics["grad_norm"].compute())
            update = replace(update, metrics={**update.metrics, "loss_scale": Last(scale)})
        return [update]

    def _ready_for(self, step: Step) -> Engine:
        """The engine, started, and up to date with what handlers have done."""
        for micro_batch in step.micro_batches[:1]:
            self._built_for(micro_batch).objective.meet(micro_batch.data)
            if not self._started:
                self._batch = batches.outline(batches.unpack(micro_batch.data))
        if not self._started:
            # The main process always has a micro-batch, and the others may have none.
            inputs, self._batch = self._setup.group.gather((self._inputs, self._batch))[0]
            self._build(inputs).weights.agree(self._setup.group)
        engine = self._build(self._inputs)
        self._check_unchanged(engine)
        self._refresh(engine, survey=not (self._started and engine.objective.eager))
        attributes, before = self._attributes, self._started_for
        self._started_for = (attributes.version, attributes.optimizer_version)
        refrozen = before[0] != attributes.version and engine.weights.refrozen()
        retuned = before[1] != attributes.optimizer_version and not engine.objective.eager
        if refrozen or retuned or not self._started:
            self._start(engine)
        return engine

    def _start(self, engine: Engine) -> None:
        self._watched, self._started = self._diagnostics_state(), False
        self._check_trainable()
        engine.objective.sort_variables()
        engine.optimizer.build(engine.weights.trainable)
        engine.start(self._watched, predict=self._predicts("train"))
        self._started = True

    def _refresh(self, engine: Engine, *, survey: bool) -> None:
        """Have the passes see the attributes' present values, those of the peers' layers too."""
        objective, note = engine.objective, self._setup.note
        versions = [each._attributes.refresh() for each in (self, *self._peers)]
        if survey and self._batch is not None and versions != self._surveyed_for:
            compiled = not objective.eager
            objective.survey(self._batch)
            self._surveyed_for = versions
            if compiled and objective.eager:
                engine.forget_passes()
                names = ", ".join(f"model.{p}{n}" for p, n in sorted(self._attributes.moving))
                note(
                    f"Each pass changes {names or 'a Python attribute of a layer'}, so the model "
                    "is not compiled, and steps are slow. Keep that value in a variable, made "
                    "with add_weight(trainable=False)."
                )
        if versions != self._traced_for:
            engine.forget_passes()
            self._traced_for = versions
            if versions[0] == _MANY_CHANGES and not objective.eager:
                note(
                    f"The model has been compiled {_MANY_CHANGES} times, because Python values "
                    "that it reads were set. Keep a value that changes often in a keras.Variable."
                )

    def _check_trainable(self) -> None:
        if not self.model.trainable_weights:
            raise UsageError("The model has no trainable weights. Unfreeze some.")

    def _check_compiled_once(self) -> None:
        if (self.model.optimizer, self.model._loss_tracker) != self._compiled_with:
            raise _next_phase("Compiling the model again")

    def _check_unchanged(self, engine: Engine) -> None:
        self._check_compiled_once()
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
        built = self._engine

        def evaluate(micro_batch: MicroBatch, seeds: Seeds) -> Report:
            nonlocal built
            engine = self._built_for(micro_batch)
            if not built:
                built = engine
                stack.enter_context(self._traceless(engine, stateless=fn is None))
            if fn is None:
                self._check_compiled_once()
                engine.objective.meet(micro_batch.data)
                return engine.measure(micro_batch, seeds, predict=self._predicts(name))
            engine.objective.generators.seed(seeds.derive("forward", micro_batch.position))
            return engine.call(lambda batch: fn(self.model, batch), micro_batch, seeds)

        with ExitStack() as stack:
            # At once, because a peer that measures first may call this model.
            stack.enter_context(self.averaged())
            if built:
                stack.enter_context(self._traceless(built, stateless=fn is None))
            yield evaluate

    @contextmanager
    def _traceless(self, engine: Engine, *, stateless: bool) -> Iterator[None]:
        """Around evaluation. Our own passes change no variable, where a user's function may."""
        objective = engine.objective
        self._refresh(engine, survey=not objective.eager)
        listed = [] if stateless else [*self.model.metrics_variables, *(objective.surveyed or ())]
        others = {str(place): variable for place, variable in enumerate(listed)}
        with ExitStack() as stack:
            stack.enter_context(self._attributes.kept())
            stack.callback(assign, others, copied(others))
            if not stateless:
                stack.enter_context(self.holding(copied(engine.weights.all)))
            yield

    @contextmanager
    def averaged(self) -> Iterator[None]:
        with ExitStack() as stack:
            if (shown := self._averages()) and self._engine is not None:
                stack.enter_context(self.holding(copied(self._engine.weights.all | dict(shown))))
            yield

    def _predicts(self, name: str) -> bool:
        wanted = self._predictions
        return wanted if isinstance(wanted, bool) else name in wanted

    def learning_rate(self) -> float | None:
        return float(to_numpy(keras.ops.convert_to_tensor(self.model.optimizer.learning_rate)))

    def objects(self) -> dict[str, Any]:
        return {"model": self.model}

    def schedule(self, steps: Sequence[int]) -> dict[int, list[float]]:
        if RATE in self._settings:
            return {step: [self._settings[RATE]] for step in steps}
        schedule, rates = self._rate_holder, {}
        # Compiled if it can be, because JAX would compile each call of a schedule with a `cond`.
        for fn in (self._engine_class.compiled(lambda count: schedule(count)), schedule):
            with generators_kept(), self._attributes.as_given(), suppress(Exception):
                for step in steps:
                    count = keras.ops.convert_to_tensor(step - 1, "int32")
                    rates[step] = float(to_numpy(fn(count)))
                break
        return {step: [rate] for step, rate in rates.items() if math.isfinite(rate)}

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
        if engine.objective.surveyed:
            self._refresh(engine, survey=True)
        own, shown = engine.weights.all, self._averages()
        with self._unaveraged():
            weights = on_host(own | dict(shown))
            unaveraged = {name: own[name] for name in shown}
            rest = {
                "inputs": self._inputs,
                "unaveraged": on_host(unaveraged) if self._working else copied(unaveraged),
                "optimizer": on_host(engine.optimizer.variables),
                "scaling": on_host(engine.optimizer.scaling),
                "diagnostics": self._diagnostics_state(),
            }
        if attributes := self._attributes.state():
            rest["attributes"] = attributes
        optimized = engine.optimizer.optimized()
        if optimized and (attributes or optimized != list(engine.weights.trainable)):
            rest["optimized"] = optimized
        if outside := self._outside(engine):
            rest["outside"] = {"batch": self._batch, "variables": on_host(outside)}
        frozen = {name: fingerprint(weights[name]) for name in engine.weights.frozen}
        return State(weights, rest, frozen)

    def _diagnostics_state(self) -> Any:
        watched = self._watched
        if self._started and self._engine is not None:
            watched = self._engine.diagnostics_state()
        return trees.map_leaves(to_numpy, watched) if watched else None

    def _outside(self, engine: Engine) -> dict[str, Any]:
        """The variables that a training pass uses and no learner saves, by their order of use."""
        models = [each.model for each in (self, *self._peers)]
        owned = (v for model in models for v in (*model.weights, *model.optimizer.variables))
        saved = set(map(id, owned)) if engine.objective.surveyed else set()
        loose = [v for v in engine.objective.surveyed or () if id(v) not in saved]
        return {f"{place} {list(v.shape)}": v for place, v in enumerate(loose)}

    def restore(self, state: State, settings: Mapping[str, Any]) -> None:
        check_same_kind(settings, self._settings, ["learner"])
        rest = state.rest or {}
        if self._inputs is None:
            self._inputs = rest.get("inputs")
        if self._engine is None:
            # A layer that is frozen makes frozen weights.
            self._attributes.restore(rest.get("attributes", []))
        engine = self._engine if self._inputs is None else self._build(self._inputs)
        self._attributes.restore(rest.get("attributes", []))
        if state.weights:
            self.load_weights({**state.weights, **rest.get("unaveraged", {})})
        if engine is not None and rest.get("optimizer"):
            self._restore_training(engine, rest, settings)
        self._remember()

    def _restore_training(
        self, engine: Engine, rest: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> None:
        engine.optimizer.build(rest.get("optimized") or Weights(self.model).trainable)
        moments = dict(rest["optimizer"])
        if settings.get("optimizer") != self._settings["optimizer"]:
            # Another kind starts afresh, but a schedule and the averages need the count.
            kept = {name: v for name, v in moments.items() if name.startswith("average/")}
            counted = ["iteration"] if kept or RATE not in self._settings else []
            moments = kept | {n: moments[n] for n in ("learning_rate", *counted) if n in moments}
        if RATE in self._settings and settings.get(RATE) != self._settings[RATE]:
            moments["learning_rate"] = self._settings[RATE]
        engine.optimizer.restore(moments, rest["scaling"])
        self._watched, self._started = rest["diagnostics"], False
        if "outside" in rest:
            self._batch, stored = rest["outside"]["batch"], rest["outside"]["variables"]
            # Another program, which only starts from this run, may take other batches.
            with suppress(Exception):
                self._refresh(engine, survey=True)
            if (outside := self._outside(engine)).keys() == stored.keys():
                assign(outside, stored)

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        averages.forget(self._compiled_with[0])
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
