"""The forward pass, the loss and the metrics as one pure function, on any back end."""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
from keras import ops

from treadle.core.seeds import generators_kept
from treadle.errors import UsageError
from treadle.keras import _compat, losses
from treadle.keras.adapter import unseeded_from
from treadle.keras.attributes import ModelAttributes
from treadle.keras.batches import KerasBatch, outline, symbolic, unpack
from treadle.keras.metrics import ModelMetrics, compute_metrics
from treadle.keras.model import ModelWeights, named_layers, overrides, values
from treadle.keras.scope import PassScope, SeedGenerators
from treadle.learners.protocol import Loss
from treadle.metrics.aggregation import divert_logs
from treadle.metrics.metric import Metric
from treadle.metrics.reducers import Collect

_RUNNING_STATISTIC = re.compile(r"(moving|running|renorm)_")


class Objective:
    """Changes no variable, and so can be traced and needs nothing undone after a failure.

    A pass may use variables outside the model, such as a teacher's. They are named `outside.0` and
    so on as they are met, and `surveyed` lists those of a training pass in the order of their use.
    """

    def __init__(
        self,
        weights: ModelWeights,
        metrics: ModelMetrics,
        attributes: ModelAttributes,
        *,
        exact: bool,
    ) -> None:
        model = self.model = weights.model
        self.weights, self._metrics = weights, metrics
        self._attributes, self._exact = attributes, exact
        self._needs_targets = model.loss is not None and not overrides(model, "compute_loss")
        self._own_metrics = overrides(model, "compute_metrics")
        self._checked = self._keeps_tensors = False
        self.generators, self.summed_losses = SeedGenerators(model), losses.SummedLosses(model)
        self._own = set(map(id, [*weights.all.values(), *self.generators.variables.values()]))
        self._outside: dict[str, Any] = {}
        self._written: dict[str, Any] = {}
        self.surveyed: list[Any] | None = None
        self.buffers = weights.buffers
        """The variables that a training pass may change."""
        self.ran = False
        """Set whenever a training pass runs in Python."""

    @property
    def eager(self) -> bool:
        """Whether every pass runs in Python."""
        backend, model = keras.config.backend(), self.model
        uncompiled = backend == "torch" or (backend == "jax" and not model.jit_compile)
        return bool(uncompiled or model.run_eagerly or self.stateful)

    @property
    def stateful(self) -> bool:
        """Whether a pass hands Python attributes on to the next."""
        return self._keeps_tensors or bool(self._attributes.moving)

    def constants(self) -> dict[str, Any]:
        """The other variables that a pass reads. Between two `sort_variables`, they only grow."""
        outside = {name: v for name, v in self._outside.items() if name not in self.buffers}
        return self.weights.frozen | outside

    def sort_variables(self) -> None:
        """Take up what has been frozen, and what a survey has found. Compile anew afterwards."""
        self.weights.classify()
        self.buffers = self.weights.buffers | self._written

    def survey(self, outlined: Any) -> None:
        """Find what a training pass uses and changes, by one that computes nothing."""
        attributes = self._attributes

        def train(*batch: Any) -> None:
            seeds = ops.convert_to_tensor(self.generators.states(0))
            with self._scope({}, seeds) as scope:
                self._forward(batch, training=True)
            self.surveyed = [v for v in scope.outside.values() if v is not self.summed_losses.size]
            self._written |= {n: v for n, v in self._outside.items() if id(v) in scope.assigned}
            self._check_assigned(scope, self.weights.buffers | self._written)

        def passes() -> bool:
            try:
                _compat.call_symbolically(train, *symbolic(outlined))
            except UsageError:
                raise
            except Exception:
                return False  # A real pass will say why, unless it only needs real numbers.
            return True

        self._check_targets(outlined)
        self.surveyed = self.surveyed or []
        self._build(outlined)
        with generators_kept(), divert_logs(), attributes.kept():
            before = attributes.read()
            if passes() and attributes.changed_since(before):
                after_one = attributes.read()
                self._keeps_tensors |= not passes()
                attributes.moving |= attributes.changed_since(after_one, plain=True)
        for path, name in sorted(attributes.moving) if self._exact else ():
            raise _inexact(f"the attribute model.{path}{name}")

    def _build(self, outlined: Any) -> None:
        if not self._metrics.built:
            with generators_kept(), self._attributes.kept():
                self._metrics.build(outlined)
        for layer in named_layers(self.model).values():
            self._own.update(map(id, layer.metrics_variables))

    def _check_targets(self, batch: KerasBatch) -> None:
        if self._unlabelled(batch):
            raise UsageError(
                "The model's loss needs targets, and the batch has none. Pass the data as a "
                "tuple: treadle.Batches((x, y), batch_size=32)."
            )

    def prepare(self, data: Any) -> None:
        """Get ready for batches like this one. Must come first, outside any tracing."""
        if self._checked or self._unlabelled(batch := unpack(data)):
            return
        self._build(outline(batch))
        losses.check_reductions(self.model)

        def update(sums: list[Any] | None) -> list[Any]:
            tensors = keras.tree.map_structure(ops.convert_to_tensor, batch, none_is_leaf=False)
            seeds = ops.convert_to_tensor(self.generators.states(0))
            with divert_logs(), self._scope(values(self.weights.all), seeds, sums):
                self._forward(tensors, training=False)
                return [variable.value for variable in self._metrics.variables]

        with self._attributes.kept():
            self._metrics.check_merging(update)
        self._checked = True

    def train(
        self,
        trainable: Mapping[str, Any],
        rest: Mapping[str, Any],
        batch: KerasBatch,
        seeds: Any,
        scale: Any,
        predict: bool,
    ) -> tuple[Loss, dict[str, Any]]:
        """The loss, and the buffers that have changed. `rest` holds all other weights.

        Gradients go through the model multiplied by `scale`, and arrive without it.
        """
        self._check_targets(batch)
        self.ran = True
        if scale is not None:
            trainable = {
                name: _with_scaled_gradient(value, 1 / scale) for name, value in trainable.items()
            }
        with self._scope({**rest, **trainable}, seeds) as scope:
            outputs, loss = self._forward(batch, training=True)
        self._check_assigned(scope, self.buffers)
        changed = {
            name: scope.get_current_value(variable)
            for name, variable in self.buffers.items()
            if id(variable) in scope.assigned
        }
        value = loss.value if scale is None else _with_scaled_gradient(loss.value, scale)
        metrics = {**(loss.metrics or {}), **(_predictions(outputs) if predict else {})}
        return Loss(value, loss.weight, metrics), changed

    def _check_assigned(self, scope: PassScope, buffers: Mapping[str, Any]) -> None:
        for name, variable in (self.weights.all | self._outside).items():
            if id(variable) not in scope.assigned:
                continue
            if name in self._outside and name not in buffers:
                raise UsageError(
                    f"A pass assigns to {variable.path}, which is outside the model, though the "
                    "first pass did not. Make its layer an attribute of the model."
                )
            if name not in buffers:
                raise UsageError(
                    f"A forward pass that assigns to a learnable weight is not supported, and this "
                    f"one assigns to {name} ({variable.path}). Use a constraint or a "
                    "handler, or create the weight with trainable=False."
                )
            # What is only written is a cache.
            handed_on = id(variable) in scope.read and not _RUNNING_STATISTIC.match(variable.name)
            if self._exact and handed_on:
                raise _inexact(f"the variable {name} ({variable.path})")

    def evaluate(
        self, weights: Mapping[str, Any], batch: KerasBatch, seeds: Any, predict: bool
    ) -> Any:
        """A `Loss` or, for a batch with no targets, only the predictions."""
        if self._unlabelled(batch) and not predict:
            raise UsageError(
                "The batch has no targets, so there is nothing to measure. Pass the data as "
                "(x, y), or ask for the outputs with Learner(model, predictions=True)."
            )
        with self._scope(weights, seeds):
            if self._unlabelled(batch):
                return _predictions(self._outputs(batch[0], training=False))
            outputs, loss = self._forward(batch, training=False)
        predicted = _predictions(outputs) if predict else {}
        return Loss(loss.value, loss.weight, {**(loss.metrics or {}), **predicted})

    def _unlabelled(self, batch: KerasBatch) -> bool:
        return batch[1] is None and self._needs_targets

    @contextmanager
    def _scope(
        self, weights: Mapping[str, Any], seeds: Any, sums: list[Any] | None = None
    ) -> Iterator[PassScope]:
        variables = self.weights.all | self._outside
        arrays = {id(variables[name]): array for name, array in weights.items()}
        for place, variable in enumerate(self.generators.variables.values()):
            arrays[id(variable)] = seeds[place]
        for place, variable in enumerate(self._metrics.variables):
            start = ops.zeros(variable.shape, variable.dtype) if sums is None else sums[place]
            arrays[id(variable)] = start
        with (
            unseeded_from(self.generators.unseeded),
            PassScope(arrays, self._own, seeds[-1]) as scope,
        ):
            yield scope
        known = set(map(id, self._outside.values()))
        for variable in scope.outside.values():
            if id(variable) not in known:
                self._outside[f"outside.{len(self._outside)}"] = variable

    def _outputs(self, x: Any, *, training: bool) -> Any:
        model = self.model
        return model(x, training=training) if _compat.takes_training(model) else model(x)

    def _forward(self, batch: KerasBatch, *, training: bool) -> tuple[Any, Loss]:
        """The outputs and the loss."""
        model, (x, y, sample_weight) = self.model, batch
        seen: list[Any] = []
        # With no compiled loss, a layer may compute one for `add_loss`.
        with losses.noting_divisors(seen) if model.loss is None else nullcontext():
            outputs = self._outputs(x, training=training)
        # Keras's JAX trainer would go on with a loss of 0.
        if model.loss is None and not overrides(model, "compute_loss") and not model.losses:
            raise UsageError(
                "The model has no loss. Pass loss= to compile, call add_loss in a layer, or "
                "override compute_loss."
            )
        with (
            losses.noting_divisors(seen),
            self.summed_losses.scaled() if training else nullcontext(),
        ):
            value = _compat.compute_loss(model, x, y, outputs, sample_weight, training=training)
        extra = {}
        if self._own_metrics:
            logs = compute_metrics(model, x, y, outputs, sample_weight)
            extra = {name: v for name, v in logs.items() if name not in self._metrics.names}
        elif _compat.compiled_metrics(model) is not None:
            _compat.compiled_metrics(model).update_state(y, outputs, sample_weight)
        report = self._metrics.report([variable.value for variable in self._metrics.variables])
        return outputs, Loss(value, losses.weight_of(seen, model), report | extra)


def _inexact(what: str) -> UsageError:
    return UsageError(
        f"Each pass changes {what}. With exact=True every micro-batch starts from the step's "
        "values, so most of those changes would be lost. Leave out exact=True."
    )


def _with_scaled_gradient(value: Any, factor: Any) -> Any:
    """The same value, through which a gradient passes multiplied by `factor`."""
    value = ops.convert_to_tensor(value)
    fixed = ops.stop_gradient(value)
    return fixed + (value - fixed) * ops.cast(factor, keras.backend.standardize_dtype(value.dtype))


def _predictions(outputs: Any) -> dict[str, Metric]:
    if not keras.tree.is_nested(outputs):
        return {"predictions": Collect(outputs)}
    structure = keras.tree.map_structure(lambda _: 0, outputs)
    collected = Collect(dict(enumerate(keras.tree.flatten(outputs))))
    return {"predictions": collected.map(functools.partial(_packed, structure))}


def _packed(structure: Any, flat: Mapping[int, Any]) -> Any:
    return keras.tree.pack_sequence_as(structure, [flat[place] for place in range(len(flat))])
