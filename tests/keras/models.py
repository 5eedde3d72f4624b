"""Small models and data. Only a process that has chosen its back end may import this."""

import keras
import numpy as np
from keras import layers

import treadle
import treadle.keras

BACKEND = keras.config.backend()

_random = np.random.default_rng(0)
X = _random.normal(size=(24, 4)).astype(np.float32)
Y = (X[:, :1] + 0.5 * _random.normal(size=(24, 1)) > 0).astype(np.float32)
W = _random.uniform(0.5, 2, 24).astype(np.float32)


def classifier(optimizer="sgd", *middle, built=True, seed=0, dense=None, **options):
    treadle.seed(seed)
    first = [keras.Input((4,))] * built
    hidden = layers.Dense(6, "tanh", **(dense or {}))
    model = keras.Sequential([*first, hidden, *middle, layers.Dense(1, "sigmoid", dtype="float32")])
    model.compile(optimizer, **{"loss": "binary_crossentropy", **options})
    return model


def in_order(data, batch_size=8, micro_batch_size=None):
    return treadle.Batches(data, batch_size, micro_batch_size=micro_batch_size, shuffle=False)


ONES = in_order((np.ones((4, 1), np.float32),) * 2, 1)


def scale(initial=1.0):
    """A layer that multiplies by its one weight."""
    layer = layers.Dense(1, None, False, keras.initializers.Constant(initial))
    layer.build((None, 1))
    return layer


def line(optimizer=None, *more, **options):
    """The loss is the output. So on `ONES`, and with no more layers, the gradient is 1."""
    model = keras.Sequential([keras.Input((1,)), scale(), *more])
    model.compile(optimizer or keras.optimizers.SGD(1.0), lambda y, output: output, **options)
    return model


def value(model):
    return model.get_weights()[0].item()


def start(model, train=None, valid=None, *, predictions=False, diagnostics=None, **options):
    learner = treadle.keras.Learner(model, predictions=predictions, diagnostics=diagnostics)
    train = in_order((X, Y)) if train is None else train
    return treadle.Run(learner, train, valid, sinks=[], **options)


def rows(data, part):
    return keras.tree.map_structure(lambda array: array[part], data)


def assert_weights(found, expected, tolerance=0.0):
    lists = [each if isinstance(each, list) else each.get_weights() for each in (found, expected)]
    for one, other in zip(*lists, strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance)


def history(directory):
    found = treadle.history(directory)
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in found]
