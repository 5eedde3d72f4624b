"""Keras on TensorFlow, in one process: a compiled pass per kind of batch, and a compiled update."""

import functools
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import config

from treadle.core import trees
from treadle.core.distributed import launched_size
from treadle.core.seeds import Seeds
from treadle.diagnostics import readings_of, report_readings, squared_norm
from treadle.errors import UsageError
from treadle.keras.batches import unpack
from treadle.keras.engine import Engine
from treadle.keras.graphs import Program
from treadle.keras.weights import values
from treadle.learners.protocol import MicroBatch, Report, Setup, Step, Update, measure
from treadle.metrics.metric import Metric
from treadle.metrics.reducers import Last, Mean

Tensors = dict[str, Any]


@dataclass
class _Passed:
    """`gradient` times `factor` is the step's. `buffers` are those that are kept."""

    gradient: Tensors = field(default_factory=dict)
    factor: float = 1.0
    buffers: Tensors = field(default_factory=dict)
    reports: list[Report] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    squares: list[Any] = field(default_factory=list)


class OnTensorFlow(Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._programs: dict[Any, Program] = {}

    @staticmethod
    def set_up() -> None:
        _check_alone(1)

    @staticmethod
    def check(model: Any, setup: Setup) -> None:
        _check_alone(setup.group.size)
        if model._distribute_strategy is not None or tf.distribute.has_strategy():
            raise UsageError(
                f"tf.distribute ({type(model.distribute_strategy).__name__}) is not supported. "
                "Make the model outside the strategy's scope. For several devices, use the JAX "
                "or PyTorch back end."
            )

    @staticmethod
    @contextmanager
    def settings_for(setup: Setup) -> Iterator[None]:
        switch = setup.exact and not config.is_op_determinism_enabled()
        if switch:
            config.enable_op_determinism()
        try:
            yield
        finally:
            if switch:
                config.disable_op_determinism()

    @staticmethod
    def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
        graph: Callable[..., Any] = tf.function(fn, autograph=False)
        return graph

    def _as_compiled(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` in the way that the model's `compile` asks for."""
        model = self.objective.model
        if self.objective.eager:
            return fn
        # A graph for each shape: with an unknown batch size, Keras weights its metrics wrongly.
        graph: Callable[..., Any] = tf.function(fn, autograph=False, jit_compile=model.jit_compile)
        return graph

    def start(self, diagnostics: Any, *, predict: bool) -> None:
        self._predict = predict
        self.forget_passes()
        self._update = self._as_compiled(self._trace_update)
        self._add, self._square = self.compiled(_added), self.compiled(squared_norm)
        self._watched = None
        if self.diagnostics is not None:
            trainable = values(self.weights.trainable)
            self._watched = self.diagnostics.init(trainable, diagnostics, accumulating=True)
            # Apart from the update, whose graph is then the same with and without diagnostics.
            self._watch = self.compiled(self._trace_diagnostics)

    def forget_passes(self) -> None:
        self._programs = {}

    def step(self, step: Step) -> Update:
        passed = self._passes(step)
        if not any(passed.weights):
            rate = float(self.optimizer.rate().numpy())
            return Update(passed.reports, {"lr": Last(rate)}, skipped=True)
        if not passed.gradient:
            raise UsageError("The loss depends on none of the model's trainable weights.")
        trainable = self.weights.trainable if self.diagnostics else {}
        old = {name: tf.identity(variable.value) for name, variable in trainable.items()}
        factor = np.float32(passed.factor)
        scaling = None if factor == 1 else tf.constant(factor)
        numbers = self._update(passed.gradient, scaling, passed.buffers)
        rate, norm, *clipped = numbers.numpy().tolist()
        metrics: dict[str, Metric] = {"lr": Last(rate), "grad_norm": Mean(norm, 1)}
        if not math.isfinite(norm):
            return Update(passed.reports, metrics, skipped=True)
        if clipped:
            metrics["clipped"] = Mean(clipped[0], 1)
        if self.diagnostics is not None:
            due = self.diagnostics.due(step.number)
            several = (
                (tf.stack(passed.squares), np.array(passed.weights, np.float32))
                if passed.squares
                else None
            )
            self._watched, readings = self._watch(
                self._watched, passed.gradient, factor, old, several, due
            )
            metrics |= (
                report_readings(self.diagnostics, self._watched, readings.numpy()) if due else {}
            )
        return Update(passed.reports, metrics)

    def _passes(self, step: Step) -> _Passed:
        passed = _Passed()
        estimating = step.count > 1 and self.diagnostics and self.diagnostics.noise_scale
        exact = self.setup.exact
        start = {name: tf.convert_to_tensor(v.value) for name, v in self.objective.buffers.items()}
        for micro_batch in step.micro_batches:
            given = start if exact else start | passed.buffers
            found, report = self._run(self._trace_pass, micro_batch, step.seeds, given)
            gradient, buffers, weight = found[0], found[1], float(found[2])
            if not 0 <= weight < math.inf:
                raise UsageError(f"The loss's weight must be a count, 0 or more, not {weight}.")
            if not weight:  # What it has averaged may be NaN.
                buffers = {n: b for n, b in buffers.items() if not _has_nan(b)}
            if not exact or (weight and not any(passed.weights)):
                passed.buffers = passed.buffers | buffers
            if step.count == 1:
                passed.gradient = gradient
            elif weight:  # A mean over nothing is NaN, and NaN times 0 is NaN.
                share = tf.constant(np.float32(weight / step.size))
                passed.gradient = self._add(passed.gradient, gradient, share)
            if estimating:
                passed.squares.append(self._square(gradient))
            passed.reports.append(report)
            passed.weights.append(weight)
        if step.count > 1 and any(passed.weights):
            passed.factor = step.size / math.fsum(passed.weights)
        return passed

    def measure(self, micro_batch: MicroBatch, seeds: Seeds, *, predict: bool) -> Report:
        def evaluate(batch: Any, states: Any, buffers: None, traced: Any) -> None:
            weights = values(self.weights.all)
            traced(lambda: self.objective.evaluate(weights, batch, states, predict))

        return self._run(evaluate, micro_batch, seeds, None, kind=predict)[1]

    def call(self, fn: Callable[[Any], Any], micro_batch: MicroBatch, seeds: Seeds) -> Report:
        batch = trees.map_leaves(_tensor, micro_batch.data)
        return measure(lambda: fn(batch), micro_batch, seeds)[1]

    def _run(
        self,
        fn: Callable[..., Any],
        micro_batch: MicroBatch,
        seeds: Seeds,
        buffers: Tensors | None,
        kind: Any = None,
    ) -> tuple[Any, Report]:
        batch = trees.map_leaves(_tensor, unpack(micro_batch.data))
        key = (kind, micro_batch.samples)
        if key not in self._programs:
            self._programs[key] = Program(fn, micro_batch.samples, self._as_compiled)
        if self.objective.eager:
            seeds.apply("forward", micro_batch.position)
        states = self.objective.generators.states(seeds.derive("forward", micro_batch.position))
        return self._programs[key](batch, tf.constant(states), buffers)

    def _trace_pass(
        self, batch: Any, states: Any, given: Tensors, traced: Any
    ) -> tuple[Tensors, Tensors, Any]:
        trainable = values(self.weights.trainable)
        rest = values(self.weights.frozen) | given
        buffers: Tensors = {}

        def train() -> Any:
            loss, changed = self.objective.train(
                trainable, rest, batch, states, self.optimizer.scale(), self._predict
            )
            buffers.update(changed)
            return loss

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(trainable)
            loss = traced(train)
        found = tape.gradient(loss.value, trainable)
        gradient = {name: tf.convert_to_tensor(g) for name, g in found.items() if g is not None}
        return gradient, buffers, tf.cast(loss.weight, tf.float32)

    def _trace_update(self, gradient: Tensors, factor: Any, buffers: Tensors) -> Any:
        gradient = gradient if factor is None else _scaled(gradient, factor)
        trainable = self.weights.trainable
        ordered = [
            tf.cast(gradient[name], variable.dtype) if name in gradient else None
            for name, variable in trainable.items()
        ]
        rate, norm = tf.identity(self.optimizer.rate()), _norm(gradient)
        numbers = [rate, norm, self.optimizer.clipped(ordered)]
        stacked = tf.stack([tf.cast(each, tf.float64) for each in numbers if each is not None])

        def apply() -> None:
            self.optimizer.apply(ordered)
            for name, value in buffers.items():
                self.objective.buffers[name].assign(value)

        tf.cond(tf.math.is_finite(norm), apply, lambda: None)
        return stacked

    def _trace_diagnostics(
        self, state: Any, gradient: Tensors, factor: Any, old: Tensors, several: Any, due: bool
    ) -> tuple[Any, Any]:
        assert self.diagnostics is not None
        new = {name: tf.identity(v.value) for name, v in self.weights.trainable.items()}
        fields = {
            kind: [
                tf.identity(variable.value) for name, variable in variables.items() if name in new
            ]
            for kind, variables in self.optimizer.fields.items()
        }
        grads = _scaled(gradient, factor)
        state = self.diagnostics.update(
            state, None, grads, old, new, fields, measure=due, micro_batches=several
        )
        return state, readings_of(self.diagnostics, state) if due else None

    def diagnostics_state(self) -> Any:
        return self._watched


def _check_alone(size: int) -> None:
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    workers = sum(len(cluster.get(job, ())) for job in ("chief", "master", "worker"))
    if (size := max(size, workers, launched_size())) > 1:
        raise UsageError(
            f"Several processes are not supported on the TensorFlow back end, and there are "
            f"{size}. Set KERAS_BACKEND to jax or torch, or start one process, without "
            "WORLD_SIZE or TF_CONFIG."
        )


def _tensor(leaf: Any) -> Any:
    return tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf


def _has_nan(tensor: Any) -> bool:
    return tensor.dtype.is_floating and bool(tf.reduce_any(tf.math.is_nan(tensor)))


def _scaled(gradient: Tensors, factor: Any) -> Tensors:
    wide = {n: g if g.dtype == tf.float64 else tf.cast(g, tf.float32) for n, g in gradient.items()}
    return {name: g * tf.cast(factor, g.dtype) for name, g in wide.items()}


def _added(total: Tensors, gradient: Tensors, share: Any) -> Tensors:
    return total | {
        n: total[n] + g if n in total else g for n, g in _scaled(gradient, share).items()
    }


def _norm(gradient: Tensors) -> Any:
    """The L2 norm. It is finite if every element is, though their squares may not be."""

    def in_type(dtype: Any) -> Any:
        squares = [tf.reduce_sum(tf.square(tf.cast(g, dtype))) for g in gradient.values()]
        return tf.cast(tf.sqrt(tf.add_n(squares)), tf.float64)

    plain = in_type(tf.float32)
    return tf.cond(tf.math.is_finite(plain), lambda: plain, functools.partial(in_type, tf.float64))


ENGINE = OnTensorFlow
