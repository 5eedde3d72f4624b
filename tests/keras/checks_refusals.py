"""What is not supported is refused by name."""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

import treadle

from tests.keras.models import BACKEND, X, Y, assert_weights, classifier, in_order, start


class OwnStep(keras.Sequential):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


class Largest(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.top = self.add_variable((), "zeros", name="top")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.top.assign(ops.maximum(self.top, ops.max(y_pred)))

    def result(self):
        return self.top


class LateHead(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.head = layers.Dense(6), layers.Dense(1)

    def build(self, shape):
        self.body.build(shape)

    def call(self, x):
        return self.body(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(self.head(y_pred))


class Halved(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred) / 2


def compiled(model, loss="mse"):
    model.compile("sgd", loss)
    return model


def frozen():
    model = classifier()
    model.trainable = False
    return model


REFUSED = {
    "must be a Keras 3 keras.Model": lambda: layers.Dense(1),
    "not compiled": lambda: keras.Sequential([layers.Dense(1)]),
    "custom train_step": lambda: compiled(OwnStep([layers.Dense(1)])),
    "stateful=True": lambda: compiled(keras.Sequential([layers.LSTM(1, stateful=True)])),
    "gradient_accumulation_steps=2": lambda: classifier(
        optimizers.SGD(gradient_accumulation_steps=2)
    ),
    "function as learning_rate": lambda: classifier(optimizers.SGD(lambda: 0.1)),
    "MultiOptimizer": lambda: classifier(optimizers.MultiOptimizer(lambda v: optimizers.SGD())),
    "no trainable weights": frozen,
    "has no loss": lambda: classifier(loss=None),
    "reduction='sum'.*compute_loss": lambda: compiled(
        Halved([layers.Dense(1)]), keras.losses.Huber(reduction="sum")
    ),
    "reduction=None": lambda: classifier(loss=keras.losses.Huber(reduction=None)),
    "'largest' cannot be merged.*'top'": lambda: classifier(metrics=[Largest()]),
    "kernel was made after the model was built": lambda: compiled(LateHead()),
    "assigns to layers.1.kernel": lambda: classifier(
        "sgd", layers.SpectralNormalization(layers.Dense(2))
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_cannot_be_trained_exactly_is_refused(message):
    with pytest.raises(treadle.UsageError, match=message):
        start(REFUSED[message](), in_order((X, Y), 8, 4)).train(1)


def test_a_batch_of_the_wrong_form_is_refused():
    for data, message in ((X, "needs targets"), ((X, Y, Y, Y), "has 4 parts")):
        with pytest.raises(treadle.UsageError, match=message):
            start(classifier(), in_order(data)).train(1)
    with pytest.raises(treadle.UsageError, match="predictions=True"):
        start(classifier()).evaluate(in_order(X))
    with pytest.raises(treadle.UsageError, match="predictions must be"):
        start(classifier(), predictions=3)


def test_a_new_schedule_within_a_run_is_refused_and_compiling_again_takes_it_up():
    model = classifier()
    run = start(model)
    run.train(1)
    model.optimizer.learning_rate = optimizers.schedules.CosineDecay(0.1, 9)
    with pytest.raises(treadle.UsageError, match="a new schedule"):
        run.train(1)
    model.compile(optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 9)), "mse")
    model.layers[0].trainable = False
    before = model.get_weights()
    run.train(1)
    assert_weights(model.get_weights()[:2], before[:2])
    assert not np.array_equal(model.get_weights()[2], before[2])


def test_a_layer_that_keeps_jax_from_compiling_is_named(capsys):
    for traceable in (False, True):
        stubborn = layers.Identity(name="stubborn")
        stubborn.supports_jit = traceable
        treadle.Run(treadle.keras.Learner(classifier("sgd", stubborn)), in_order((X, Y)))
        assert ("stubborn" in capsys.readouterr().err) == (BACKEND == "jax" and not traceable)


def test_only_the_back_end_in_use_is_imported():
    start(classifier()).train(1)
    engines = {name.rpartition(".on_")[2] for name in sys.modules if "treadle.keras.on_" in name}
    assert engines == {BACKEND}


def test_what_one_back_end_cannot_do_is_refused(monkeypatch):
    {"jax": on_jax, "torch": on_torch, "tensorflow": on_tensorflow}[BACKEND](monkeypatch)


def on_jax(monkeypatch):
    model = classifier()
    with (
        keras.distribution.DataParallel().scope(),
        pytest.raises(treadle.UsageError, match="keras.distribution"),
    ):
        start(model)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(treadle.UsageError, match=r"treadle.keras.setup\(\)"):
        start(model)


def on_torch(monkeypatch):
    import torch

    with pytest.raises(treadle.UsageError, match="jit_compile=True"):
        start(classifier(jit_compile=True))
    with pytest.raises(treadle.UsageError, match="torch.nn.Module inside"):
        start(
            classifier(
                "sgd", layers.TorchModuleWrapper(torch.nn.Linear(6, 2), output_shape=(None, 2))
            )
        )


def assert_a_tf_data_shuffle_resumes_or_is_refused_at_once(tmp_path):
    import tensorflow as tf

    def launch(shard, directory, steps):
        seen, data = [], treadle.Stream(shard, batch_size=4, workers=1)
        run = treadle.Run(lambda batch: seen.extend(batch), data, directory=directory, sinks=[])
        run.fit(steps=steps)
        return seen

    def by_epoch(epoch):
        return numbers.shuffle(12, seed=epoch).as_numpy_iterator()

    numbers = tf.data.Dataset.range(12)
    parts = [launch(by_epoch, tmp_path / "run", steps) for steps in (4, 6)]
    assert parts[0] + parts[1] == [*by_epoch(0), *by_epoch(1)]
    shuffled = numbers.shuffle(12, seed=0)
    for shard in (lambda epoch: shuffled.as_numpy_iterator(), lambda epoch: map(int, shuffled)):
        with pytest.raises(treadle.UsageError, match="seed=epoch"):
            launch(shard, tmp_path / "refused", 1)


def on_tensorflow(monkeypatch):
    import tensorflow as tf

    noise = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=(6,))
    with pytest.raises(treadle.UsageError, match="tf.random"):
        start(classifier("sgd", noise)).train(1)
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    streamed, indexed = classifier(jit_compile=True), classifier()
    stream = treadle.Stream(lambda epoch: dataset.as_numpy_iterator(), batch_size=None)
    start(streamed, stream).fit(epochs=2)
    start(indexed).fit(epochs=2)
    assert_weights(streamed, indexed, 1e-6)
    with tempfile.TemporaryDirectory() as folder:
        assert_a_tf_data_shuffle_resumes_or_is_refused_at_once(Path(folder))
    with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
        distributed = classifier()
    with pytest.raises(treadle.UsageError, match="tf.distribute"):
        start(distributed)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(treadle.UsageError, match="Several processes.*TensorFlow"):
        start(indexed)
