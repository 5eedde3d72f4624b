"""Digits on Keras, against `fit` on the same back end."""

from functools import partial

import keras

import treadle.keras
from benchmarks.speed import digits

NAMES = {"jax": "JAX", "torch": "PyTorch", "tensorflow": "TensorFlow"}


def compiled_model(**options):
    keras.utils.set_random_seed(0)
    inputs, *hidden, outputs = digits.WIDTHS
    layers = [keras.layers.Dense(width, "relu") for width in hidden]
    model = keras.Sequential([keras.Input((inputs,)), *layers, keras.layers.Dense(outputs)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(digits.RATE), loss, **options)
    return model


def with_fit(directory, **options):
    model = compiled_model(**options)

    def train(epochs):
        model.fit(digits.IMAGES, digits.LABELS, digits.BATCH, epochs, verbose=0)
        return model.optimizer.iterations.numpy()

    return train


def with_treadle(directory):
    return digits.fitter(treadle.keras.Learner(compiled_model()), directory)


# An epoch is 56 full batches and a short one, so the full ones make whole groups.
GROUPED = "`fit`, `steps_per_execution=28`"
LOOPS = {
    "`fit`": with_fit,
    GROUPED: partial(with_fit, steps_per_execution=28),
    "Treadle": with_treadle,
}


def forget():
    keras.backend.clear_session()
    if keras.backend.backend() == "jax":
        import jax

        jax.clear_caches()


def measure(quick):
    backend = keras.backend.backend()
    # On PyTorch nothing is compiled and a step is slow, so fewer epochs show the same ratio.
    epochs, rounds = (2, 1) if quick else (5 if backend == "torch" else digits.EPOCHS, 7)
    title = f"Digits, Keras on {NAMES[backend]}"
    cold, warm, _ = digits.cold_and_warm(title, LOOPS, epochs, rounds, forget=forget)
    yield from (cold, warm)
    yield cold.ahead_of(["`fit`"], title)
    yield cold.ahead_of([GROUPED], "The same, with `fit` tuned")
