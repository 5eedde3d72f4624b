"""Skipping steps, scaling the rate, going back and changing the rate, in the middle of work."""

import numpy as np
import pytest
from keras import optimizers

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
