"""The forward pass, the loss and the metrics as one pure function, on any back end."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
from keras import ops

from treadle.errors import UsageError
from treadle.keras import divisors
from treadle.keras.adapter import unseeded_from
from treadle.keras.batches import Batch, outline, unpack
from treadle.keras.checks import overrides
from treadle.keras.generators import Generators
from treadle.keras.metrics import Metrics, compute_metrics
from treadle.keras.weights import Weights, values
from treadle.learner import Loss
from treadle.metrics.aggregation import diverted
from treadle.metrics.collecting import Collect
from treadle.metrics.metric import Metric

Arrays = Mapping[str, Any]


class _Scope(keras.StatelessScope):  # type: ignore[misc]
    """Starts from arrays by their variables' identities, and notes which are assigned to."""

    def __init__(self, arrays: dict[int, Any]) -> None:
        super().__init__(collect_losses=True)
        self.state_mapping = arrays
        self.assigned: dict[int, Any] = {}

    def add_update(self, update: tuple[Any, Any]) -> None:
        super().add_update(update)
        self.assigned[id(update[0])] = update[0]


class Objective:
    """Changes no variable, and so can be traced and needs nothing undone after a failure."""

    def __init__(self, model: Any, weights: Weights, metrics: Metrics) -> None:
        self.model, self.weights, self._metrics = model, weights, metrics
        self._needs_targets = model.loss is not None and not overrides(model, "compute_loss")
        self._own_metrics = overrides(model, "compute_metrics")
        self._checked = False
        self.generators = Generators(model)

    def meet(self, data: Any) -> None:
        """Get ready for batches like this one. Must come first, outside any tracing."""
        if self._checked or self._unlabelled(batch := unpack(data)):
            return
        if not self._metrics.built:
            self._metrics.build(outline(batch))
        divisors.check_reductions(self.model._compile_loss, accumulating=False)

        def update(sums: list[Any] | None) -> list[Any]:
            tensors = keras.tree.map_structure(ops.convert_to_tensor, batch, none_is_leaf=False)
            seeds = ops.convert_to_tensor(self.generators.states(0))
            with diverted(), self._scope(values(self.weights.all), seeds, sums):
                self._measure(tensors, self._outputs(tensors[0], training=False), training=False)
                return [variable.value for variable in self._metrics.variables]

        self._metrics.check_merging(update)
        self._checked = True

    def train(
        self, trainable: Arrays, rest: Arrays, batch: Batch, seeds: Any, scale: Any, predict: bool
    ) -> tuple[Loss, dict[str, Any]]:
        """The loss, and the buffers that have changed. `rest` holds all other weights.

        Gradients go through the model multiplied by `scale`, and arrive without it.
        """
        if self._unlabelled(batch):
            raise UsageError(
                "The model's loss needs targets, and the batch has none. Pass the data as a "
                "tuple: treadle.Batches((x, y), batch_size=32)."
            )
        if scale is not None:
            trainable = {name: _steeper(value, 1 / scale) for name, value in trainable.items()}
        with self._scope({**rest, **trainable}, seeds) as scope:
            outputs = self._outputs(batch[0], training=True)
            loss = self._measure(batch, outputs, training=True)
        self.generators.check_known(scope.assigned.values())
        changed = {
            name: scope.get_current_value(variable)
            for name, variable in self.weights.all.items()
            if id(variable) in scope.assigned
        }
        for name in changed.keys() - self.weights.buffers.keys():
            raise UsageError(
                f"A forward pass that assigns to a learnable weight is not supported, and this "
                f"one assigns to {name} ({self.weights.all[name].path}). Use a constraint or a "
                "handler, or create the weight with trainable=False."
            )
        value = loss.value if scale is None else _steeper(loss.value, scale)
        metrics = {**(loss.metrics or {}), **(_predictions(outputs) if predict else {})}
        return Loss(value, loss.weight, metrics), changed

    def evaluate(self, weights: Arrays, batch: Batch, seeds: Any, predict: bool) -> Any:
        """A `Loss` or, for a batch with no targets, only the predictions."""
        if self._unlabelled(batch) and not predict:
            raise UsageError(
                "The batch has no targets, so there is nothing to measure. Pass the data as "
                "(x, y), or ask for the outputs with Learner(model, predictions=True)."
            )
        with self._scope(weights, seeds):
            outputs = self._outputs(batch[0], training=False)
            predicted = _predictions(outputs) if predict else {}
            if self._unlabelled(batch):
                return predicted
            loss = self._measure(batch, outputs, training=False)
        return Loss(loss.value, loss.weight, {**(loss.metrics or {}), **predicted})

    def _unlabelled(self, batch: Batch) -> bool:
        return batch[1] is None and self._needs_targets

    @contextmanager
    def _scope(
        self, weights: Arrays, seeds: Any, sums: list[Any] | None = None
    ) -> Iterator[_Scope]:
        arrays = {id(variable): weights[name] for name, variable in self.weights.all.items()}
        for place, variable in enumerate(self.generators.variables.values()):
            arrays[id(variable)] = seeds[place]
        for place, variable in enumerate(self._metrics.variables):
            start = ops.zeros(variable.shape, variable.dtype) if sums is None else sums[place]
            arrays[id(variable)] = start
        with unseeded_from(self.generators.unseeded), _Scope(arrays) as scope:
            yield scope

    def _outputs(self, x: Any, *, training: bool) -> Any:
        model = self.model
        return model(x, training=training) if model._call_has_training_arg else model(x)

    def _measure(self, batch: Batch, outputs: Any, *, training: bool) -> Loss:
        model, (x, y, sample_weight) = self.model, batch
        # Keras's JAX trainer would go on with a loss of 0.
        if model.loss is None and not overrides(model, "compute_loss") and not model.losses:
            raise UsageError(
                "The model has no loss. Pass loss= to compile, call add_loss in a layer, or "
                "override compute_loss."
            )
        with divisors.watched(model._compile_loss) as seen:
            value = model._compute_loss(x, y, outputs, sample_weight, training=training)
        extra = {}
        if self._own_metrics:
            logs = compute_metrics(model, x, y, outputs, sample_weight)
            extra = {name: v for name, v in logs.items() if name not in self._metrics.names}
        elif model._compile_metrics is not None:
            model._compile_metrics.update_state(y, outputs, sample_weight)
        report = self._metrics.report([variable.value for variable in self._metrics.variables])
        return Loss(value, divisors.weight_of(seen), report | extra)


def _steeper(value: Any, factor: Any) -> Any:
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
