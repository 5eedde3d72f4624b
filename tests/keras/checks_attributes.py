"""Python attributes that a handler sets, or that a layer changes as it runs."""

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

import treadle

from tests.keras.models import (
    ONES,
    assert_weights,
    classifier,
    history,
    in_order,
    line,
    scale,
    start,
    value,
)


class Times(layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, x):
        return x * self.factor


class WarmingUp(layers.Layer):
    def __init__(self):
        super().__init__()
        self._calls = 0

    def call(self, x):
        self._calls += 1
        self.activation = x
        return x * self._calls


class Caching(layers.Layer):
    traces = 0

    def call(self, x):
        Caching.traces += 1
        self.rows, self.activation = x.shape[0], x
        return x


class Adjustable(optimizers.schedules.LearningRateSchedule):
    def __init__(self):
        self.rate = keras.Variable(1.0, trainable=False)

    def __call__(self, step):
        return self.rate * 1


def test_what_a_handler_sets_counts_from_the_next_step_and_comes_back(tmp_path):
    def launch(steps, factor=1.0, **where):
        model = line(optimizers.SGD(schedule := Adjustable()), times := Times(factor))
        run = start(model, ONES, ONES, **(where or {"directory": tmp_path}))
        run.on("step", once=1)(lambda run: setattr(times, "factor", np.float32(10)))
        run.on("step", once=2)(lambda run: schedule.rate.assign(2.0))
        run.on("step", once=3)(lambda run: setattr(model.optimizer, "clipvalue", 4.0))
        loss = run.fit(steps=steps).metrics["valid/loss"]
        return value(model), loss

    assert launch(4) == (1 - 1 - 10 - 20 - 8, -380)
    assert launch(5) == (-38 - 8, -460)
    assert launch(6, factor=3.0, start_from=tmp_path) == (-46 - 6, -156)


def test_a_handler_freezes_and_unfreezes_layers():
    model = line(optimizers.SGD(0.25, momentum=0.5), second := scale(2.0))
    second.trainable = False
    run = start(model, ONES, diagnostics=treadle.Diagnostics())
    run.on("step", once=1)(lambda run: setattr(second, "trainable", True))
    run.on("step", once=2)(lambda run: setattr(model.layers[0], "trainable", False))
    run.on("step", once=3)(lambda run: setattr(model.layers[0], "trainable", True))
    run.train(4)
    weights, speeds = np.array([1.0, 2.0]), np.zeros(2)
    for trained in ([0], [0, 1], [1], [0, 1]):
        speeds[trained] = 0.5 * speeds[trained] - 0.25 * weights[::-1][trained]
        weights[trained] += speeds[trained]
    assert [each.item() for each in model.get_weights()] == list(weights)


def test_unfreezing_and_a_new_dropout_rate_resume_exactly_in_a_notebook_too(tmp_path):
    def make():
        optimizer = optimizers.Nadam(0.05, use_ema=True)
        return classifier(optimizer, layers.Dropout(0.1), dense={"trainable": False})

    def launch(model, name, steps):
        run = start(model, directory=tmp_path / name)

        @run.on("step", once=2)
        def next_phase(run):
            model.layers[0].trainable, model.layers[1].rate = True, 0.5
            model.optimizer.learning_rate = 0.01

        run.fit(steps=steps)
        return model

    whole = launch(make(), "whole", 5)
    launch(make(), "parts", 2)
    model = launch(make(), "parts", 3)
    assert_weights(launch(model, "parts", 5), whole)
    assert history(tmp_path / "parts") == history(tmp_path / "whole")


def test_a_layer_that_counts_its_calls_in_python_counts_only_training_and_resumes(tmp_path):
    def launch(steps, **options):
        model, data = line(None, layer := WarmingUp()), in_order((np.ones((2, 1)),) * 2, 2, 1)
        layer._calls = 0
        start(model, data, data, **options).fit(steps=steps)
        return value(model)

    assert launch(2, directory=tmp_path) == 1 - 1.5 - 3.5
    assert launch(3, directory=tmp_path) == -4 - 5.5
    with pytest.raises(treadle.UsageError, match=r"layers.1._calls.*exact=True"):
        launch(1, exact=True)


def test_a_layer_that_only_keeps_what_it_saw_stays_compiled_and_is_allowed_with_exact(tmp_path):
    model, data = line(None, Caching()), in_order((np.ones((3, 1)),) * 2, 2)
    run = start(model, data, data, directory=tmp_path, exact=True)
    run.fit(epochs=1)
    Caching.traces = 0
    run.fit(epochs=3)
    assert value(model) == 1 - 6
    assert Caching.traces == (8 if keras.config.backend() == "torch" else 0)


def test_a_captured_array_that_is_changed_in_place_counts_and_is_compiled_in_once():
    table = np.ones(1, np.float32)
    model = line(None, Caching(), layers.Lambda(lambda x: x * float(table[0]), (1,)))
    run = start(model, ONES)
    run.train(1)
    table[0] = 10
    run.train(1)
    Caching.traces = 0
    run.train(1)
    assert value(model) == 1 - 1 - 10 - 10
    assert Caching.traces == (1 if keras.config.backend() == "torch" else 0)


def test_an_eager_layer_draws_anew_from_numpy_and_may_read_the_step():
    def noisy(x):
        if run:
            seen.add((run.step, np.random.random()))
        return ops.copy(x)

    run, seen = None, set()
    run = start(line(None, layers.Lambda(noisy, (1,)), run_eagerly=True), ONES)
    run.train(1)
    seen.clear()
    run.train(2)
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [2, 2]


def test_what_the_script_does_between_two_fits_counts_once(tmp_path):
    def launch(name, steps):
        model = line(optimizers.SGD(0.25, use_ema=True), second := scale(2.0), times := Times(1.0))
        second.trainable = False
        run = start(model, ONES, directory=tmp_path / name)
        run.fit(steps=2)
        second.trainable = True
        times.factor *= 0.5
        model.optimizer.learning_rate = model.optimizer.learning_rate * 0.5
        run.fit(steps=steps)
        return model

    launch("parts", 3)
    assert_weights(launch("parts", 4), launch("whole", 4))
