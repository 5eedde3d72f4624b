"""What tells another program from the same one."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import treadle
from treadle.storage.checkpoint.encoding import check_storable

from tests.keras.models import ONES, classifier, line, start, value


class Block(layers.Layer):
    """Keras can make no config for it."""

    def __init__(self, activation, rate, path):
        super().__init__()
        self.activation, self.path_given, self.dropout = activation, path, layers.Dropout(rate)

    def call(self, x):
        return self.activation(self.dropout(x))


def settings(rate=0.1, inner=0.2, activation=keras.ops.relu, l2=0.01, heads=2, last=(), **options):
    x = keras.Input((4, 4, 3))
    hidden = layers.RandomCrop(2, 2)(x)
    hidden = layers.Dense(4, lambda x: x, kernel_regularizer=keras.regularizers.L2(l2))(hidden)
    hidden = Block(activation, inner, f"/{np.random.random()}")(layers.Dropout(rate)(hidden))
    hidden = layers.MultiHeadAttention(heads, 2)(hidden, hidden)
    for layer in last:
        hidden = layer(hidden)
    model = keras.Model(x, hidden)
    model.compile("sgd", **{"loss": keras.losses.Huber(), **options})
    return treadle.keras.Learner(model).settings()


def test_names_seeds_and_paths_are_no_settings():
    first = settings()
    check_storable(first, "settings")
    assert settings() == first


@pytest.mark.parametrize(
    ("edit", "label", "values"),
    [
        ({"rate": 0.9}, "rate of layer 2 (Dropout)", (0.1, 0.9)),
        ({"inner": 0.9}, "rate of layer 3.0 (Dropout)", (0.2, 0.9)),
        ({"activation": keras.ops.tanh}, "activation of layer 3 (Block)", ("relu", "tanh")),
        ({"l2": 0.5}, "kernel_regularizer.l2 of layer 1 (Dense)", (0.01, 0.5)),
        ({"heads": 4}, "num_heads of layer 4 (MultiHeadAttention)", (2, 4)),
        ({"last": [layers.ReLU()]}, "number of layers in the model", (5, 6)),
        ({"loss": keras.losses.Huber(2.0)}, "delta of loss", (1, 2)),
        ({"loss": "mae"}, "loss", ("Huber", "mean_absolute_error")),
        ({"loss_weights": 0.5}, "weight of loss 0", (1, 0.5)),
    ],
)
def test_an_edit_shows_under_a_label_that_names_it(edit, label, values):
    assert (settings()[label], settings(**edit)[label]) == values


def test_another_dropout_rate_is_refused_and_a_model_that_is_built_by_now_is_not(tmp_path):
    def make(rate):
        return classifier("sgd", layers.LayerNormalization(), layers.Dropout(rate), built=False)

    start(model := make(0.1), directory=tmp_path).fit(steps=1)
    assert start(model, directory=tmp_path).step == 1
    with pytest.raises(treadle.UsageError, match=r"rate of layer 2 \(Dropout\) was 0.1 .* 0.9"):
        start(make(0.9), directory=tmp_path)
    model.layers[2].rate = 0.9
    with pytest.raises(treadle.UsageError, match=r"rate of layer 2 \(Dropout\) was 0.1 .* 0.9"):
        start(model, directory=tmp_path)


def test_a_schedule_is_described_by_its_rates():
    class InPython(optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 1.0 if int(step) < 2 else 0.5

    def rates(rate):
        learner = treadle.keras.Learner(classifier(optimizers.SGD(rate)))
        assert ("learning rate" in learner.settings()) == isinstance(rate, float)
        return [each for (each,) in learner.schedule([1, 3, 10**9]).values()]

    cosine = optimizers.schedules.CosineDecay(0.0, 8, 0.5, warmup_target=1.0, warmup_steps=4)
    assert rates(cosine) == pytest.approx([0, 0.5, 0.5])
    assert rates(InPython()) == [1, 0.5, 0.5]
    assert rates(0.1) == [0.1] * 3


def test_a_schedule_may_change_ahead_and_the_past_only_if_allowed(tmp_path):
    def launch(steps, rates, factor=1.0, **options):
        schedule = optimizers.schedules.PiecewiseConstantDecay([1], rates)
        model = line(optimizers.SGD(schedule), layers.Rescaling(factor))
        start(model, ONES, directory=tmp_path, **options).fit(steps=steps)
        return value(model)

    launch(2, [1.0, 2.0])
    assert launch(3, [1.0, 4.0]) == 1 - 1 - 1 - 4
    with pytest.raises(treadle.UsageError, match="rate at step 3 was 4.0 and is now 8.0"):
        launch(4, [1.0, 8.0])
    assert launch(4, [1.0, 8.0], factor=2.0, allow_changes=True) == -5 - 16
