"""Variables and values that a pass uses though they are not the model's."""

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

import treadle

from tests.keras.models import ONES, in_order, scale, start, value


class Part(keras.Model):
    """Trains `own` on the mean of `objective(x)`, which may call anything."""

    def __init__(self, own, objective, optimizer=None):
        super().__init__()
        self.own, self.objective, self.built = own, objective, True
        self.compile(optimizer or optimizers.SGD(1.0))

    def call(self, x):
        return x

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(self.objective(x))


def test_models_that_take_turns_see_each_others_weights_and_validate_their_averages():
    first, second = scale(1.0), scale(2.0)
    parts = {
        name: Part(own, lambda x: first(second(x)), optimizers.SGD(0.25, use_ema=True))
        for name, own in (("a", first), ("b", second))
    }
    both = treadle.Alternate({name: treadle.keras.Learner(part) for name, part in parts.items()})
    run = treadle.Run(both, ONES, ONES, sinks=[])
    metrics = run.fit(steps=2).metrics
    averaged = value(first) * value(second)
    assert [metrics["valid/a/loss"], metrics["valid/b/loss"]] == pytest.approx([averaged] * 2)
    run.train(2)
    a, b = 1.0, 2.0
    for _ in range(4):
        a -= 0.25 * b
        b -= 0.25 * a
    assert (value(first), value(second)) == (a, b)


def test_a_teacher_that_a_handler_updates_is_seen_and_comes_back(tmp_path):
    def launch(steps):
        student, teacher = scale(4.0), scale(1.0)
        model = Part(student, lambda x: student(teacher(x)), optimizers.SGD(0.5))
        run = start(model, ONES, directory=tmp_path)
        run.on("step", every=2)(lambda run: teacher.kernel.assign(student.kernel))
        restored = value(teacher)
        run.fit(steps=steps)
        return restored, value(student)

    assert launch(3) == (1, 4 - 0.5 - 0.5 - 1.5)
    assert launch(5) == (3, 1.5 - 1.5 - 0)


def test_a_loss_sees_the_optimizers_count_move():
    own = scale(0.0)
    model = Part(own, lambda x: own(x) * ops.cast(model.optimizer.iterations, "float32"))
    start(model, ONES).train(4)
    assert value(own) == -(0 + 1 + 2 + 3)


def test_layers_outside_the_model_keep_statistics_and_draw_new_numbers(tmp_path):
    def launch(name, steps):
        own, norm = scale(), layers.BatchNormalization(momentum=0.5)
        norm.build((None, 1))
        seeds = [keras.random.SeedGenerator(seed) for seed in (1, 1, 2)]

        def objective(x):
            for place, generator in enumerate(seeds):
                treadle.log(f"draw{place}", keras.random.uniform((), seed=generator))
            return own(norm(x, training=True))

        data = in_order(np.ones((2, 1)), 2, 1)
        start(Part(own, objective), data, data, directory=tmp_path / name).fit(steps=steps)
        rows = [row for row in treadle.history(tmp_path / name) if "train/draw0" in row]
        draws = [[row[f"train/draw{place}"] for row in rows] for place in range(3)]
        return norm.moving_mean.numpy().item(), draws

    mean, (first, twin, other) = whole = launch("whole", 3)
    assert mean == pytest.approx(1 - 0.5**6)
    assert first == twin
    assert len({*first, *other}) == 6
    launch("parts", 1)
    assert launch("parts", 3) == whole


def test_a_loss_sees_what_a_handler_does_to_a_closure_or_to_a_layer_outside():
    factor, options, own, slope = (
        1.0,
        type("Options", (), {"factor": 1.0}),
        scale(0.0),
        layers.LeakyReLU(1.0),
    )
    run = start(Part(own, lambda x: own(slope(-x)) * factor * options.factor), ONES)

    @run.on("step", once=1)
    def assign(run):
        nonlocal factor
        factor = 2.0

    run.on("step", once=2)(lambda run: setattr(options, "factor", 3.0))
    run.on("step", once=3)(lambda run: setattr(slope, "negative_slope", 0.5))
    run.train(4)
    assert value(own) == 1 + 2 + 6 + 3
