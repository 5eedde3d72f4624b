"""A Keras model that is made outside a cross-validation's folds."""

import keras
import numpy as np
import pytest

import treadle
import treadle.keras

X = np.linspace(-1, 1, 8, dtype="float32").reshape(4, 2)
SPLITS = [([0, 1], [2, 3]), ([2, 3], [0, 1])]


def compiled(built):
    layer = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((2,)), layer] if built else [layer])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    return model


def trained(model, fold):
    train, test = (treadle.Batches((X[rows], X[rows, :1]), 2) for rows in (fold.train, fold.test))
    run = treadle.Run(treadle.keras.Learner(model), train, directory=fold.directory, sinks=[])
    run.fit(epochs=2)
    return run.evaluate(test)


@pytest.mark.parametrize("built", [True, False])
def test_a_model_made_outside_starts_every_fold_afresh(tmp_path, built):
    model = compiled(built)
    shared = treadle.cross_validate(lambda fold: trained(model, fold), SPLITS, directory=tmp_path)
    alone = treadle.cross_validate(
        lambda fold: trained(compiled(built), fold), SPLITS[1:], directory=tmp_path / "alone"
    )
    assert shared.folds[1] == alone.folds[0] and int(model.optimizer.iterations.numpy()) == 0
