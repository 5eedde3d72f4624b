"""Keras's objects beside a plain function, and the seed that a script gave to Keras."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import treadle
from treadle.keras import _compat
from treadle.keras.inventory import INSPECTOR

from tests.keras.models import BACKEND, X, Y, assert_weights, classifier, history, in_order


def test_a_tracked_model_resumes_with_its_optimizer_noise_and_running_metrics(tmp_path):
    def launch(name, steps, seed=0):
        middle = [layers.BatchNormalization(), layers.Dropout(0.3, seed=1)]
        model = classifier(optimizers.Adam(0.05), *middle, built=False, seed=seed, metrics=["mae"])
        run = treadle.Run(
            lambda batch: model.train_on_batch(*batch, return_dict=True),
            in_order((X, Y)),
            directory=tmp_path / name,
            sinks=[],
        )
        run.track("model", model)
        run.fit(steps=steps)
        return model

    whole = launch("whole", 4)
    launch("parts", 2)
    assert_weights(launch("parts", 4, seed=1), whole)
    assert history(tmp_path / "parts") == history(tmp_path / "whole")


# On JAX, Keras can apply a LossScaleOptimizer only inside its own steps.
@pytest.mark.parametrize("scaled", [False] if BACKEND == "jax" else [False, True])
def test_a_tracked_optimizer_gets_its_moments_when_it_is_built(scaled):
    def make():
        inner = optimizers.SGD(1.0, momentum=0.5)
        return optimizers.LossScaleOptimizer(inner, initial_scale=1.0) if scaled else inner

    first, second, weight = make(), make(), keras.Variable(np.zeros(1, np.float32))
    gradient = keras.ops.ones(1)
    first.apply([gradient], [weight])
    waiting = INSPECTOR.stateful(make())
    waiting.load_state_dict(INSPECTOR.stateful(first).state_dict())
    INSPECTOR.stateful(second).load_state_dict(waiting.state_dict())
    second.apply([gradient], [weight])
    assert (weight.numpy().item(), second.iterations.numpy()) == (-1 - 1.5, 2)
    assert INSPECTOR.stateful(object()) is None


def test_the_scripts_seed_is_the_last_that_it_gave_to_keras():
    keras.utils.set_random_seed(7)
    treadle.Run(lambda batch: {}, in_order(X), seed=3, sinks=[]).train(1)
    assert _compat.script_seed() == 7
    keras.utils.clear_session(free_memory=False)
    assert _compat.script_seed() is None
