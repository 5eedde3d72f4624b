"""Skipping steps, scaling the rate, going back and changing the rate, in the middle of work."""

import numpy as np
import pytest
from keras import callbacks, optimizers

import treadle
import treadle.keras

from tests.keras.models import (
    BACKEND,
    ONES,
    X,
    Y,
    assert_weights,
    classifier,
    in_order,
    line,
    value,
)
from tests.support.stepping import go_back, make_steps

ONE = (np.ones((1, 1), np.float32),) * 2

on_one_back_end = pytest.mark.skipif(BACKEND != "torch", reason="PyTorch compiles nothing.")


def start(model, data=ONES, listed=None, **options):
    learner = treadle.keras.Learner(model, callbacks=listed)
    return treadle.Run(learner, data, sinks=[], **options), learner


def test_a_skipped_step_moves_the_schedule_and_not_the_bias_correction(tmp_path):
    def made():
        return line(optimizers.Adam(optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)))

    run, learner = start(made(), directory=tmp_path)
    make_steps(learner, ONE, [1, 2], skipped=[1, 2])
    _, learner = start(model := made(), start_from=run.checkpoint().path)
    learner.set_lr_scale(2.0)
    assert make_steps(learner, ONE, [3, 4], skipped=[3]) == pytest.approx([0.05, 0.025])
    # Adam's first update is as long as its rate.
    assert value(model) == pytest.approx(1 - 0.025, abs=1e-5)


@on_one_back_end
def test_going_back_undoes_building_unfreezing_and_compiling(tmp_path):
    def made():
        optimizer = optimizers.LossScaleOptimizer(optimizers.Nadam(0.1, use_ema=True), 4.0, 2)
        model = classifier(optimizer, built=False)
        model.layers[0].trainable = False
        return model

    def go_on(learner):
        make_steps(learner, (X, Y), [1, 2])
        learner.model.layers[0].trainable = True
        make_steps(learner, (X, Y), [3, 4])
        learner.model.compile(optimizers.Adam(0.3), "mse")
        make_steps(learner, (X, Y), [5])
        return learner.model.get_weights()

    run, learner = start(made(), in_order((X, Y)), directory=tmp_path)
    paths = [run.checkpoint().path]
    run.train(2)
    paths.append(run.checkpoint().path)
    with learner.working():
        go_on(learner)
        for path in reversed(paths):
            go_back(learner, path)
            _, resumed = start(made(), in_order((X, Y)), start_from=path)
            with resumed.working():
                assert_weights(go_on(learner), go_on(resumed))


@on_one_back_end
def test_a_changed_rate_holds_over_an_earlier_state(tmp_path):
    run, learner = start(line(), directory=tmp_path)
    path = run.checkpoint().path
    (name,) = learner.changeable()
    learner.change({name: 0.25})
    assert learner.settings() == start(line(optimizers.SGD(0.25)))[1].settings()
    assert make_steps(learner, ONE, [1]) == [0.25]
    go_back(learner, path)
    assert learner.learning_rate() == 0.25


@on_one_back_end
def test_callbacks_hear_of_epochs_whose_first_last_or_every_step_is_skipped(tmp_path):
    heard = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: logs["loss"])
    for steps in (1, 10, 16):
        halving = callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        listed = [halving, heard, callbacks.TerminateOnNaN()]
        run, _ = start(model := line(), ONES, listed, directory=tmp_path)
        run.skip([1, *range(8, 13)])
        run.fit(steps=steps)
    assert value(model) == 1 - 3 / 2 - 3 / 4 - 4 / 16
    np.testing.assert_equal(model.history.history["loss"], [0.5, -0.75, np.nan, -1.34375])


@on_one_back_end
def test_a_rollback_takes_the_callbacks_back_too(tmp_path):
    y = np.ones((60, 1), np.float32)
    y[37] = 1e4

    def outcome(name, recover=None, skipped=()):
        model = line(optimizers.SGD(0.01, momentum=0.5))
        model.compile(model.optimizer, "mse", metrics=["mae"])
        slowing = callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.99)
        listed = [slowing, callbacks.CSVLogger(file := tmp_path / f"{name}.csv")]
        noise = np.resize(np.float32([[0.5], [-0.5]]), y.shape)
        data = in_order((np.ones_like(y), y + noise), 1)
        run, _ = start(model, data, listed, directory=tmp_path / name, steps_per_epoch=4)
        run.skip(skipped)
        run.fit(steps=60, recover=recover, checkpoint=treadle.every(steps=7))
        return value(model), model.history.history, file.read_text()

    assert outcome("repaired", treadle.Rollback()) == outcome("skipping", skipped=[38])
