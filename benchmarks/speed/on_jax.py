"""Digits on JAX, against a bare loop over one jitted step."""

import statistics
from functools import partial
from itertools import pairwise

import jax
import numpy as np
import optax

import treadle.jax
from benchmarks.speed import digits, on_keras
from benchmarks.timing import Target


def initial():
    random = np.random.default_rng(0)
    return [
        (np.float32(random.normal(size=(m, n)) / m**0.5), np.zeros(n, np.float32))
        for m, n in pairwise(digits.WIDTHS)
    ]


def loss_fn(params, batch, key=None):
    x, labels = batch
    for place, (kernel, bias) in enumerate(params):
        x = (jax.nn.relu(x) if place else x) @ kernel + bias
    return optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()


def bare(directory):
    optimizer, params = optax.adam(digits.RATE), jax.device_put(initial())
    state, random = optimizer.init(params), np.random.default_rng(0)
    images, labels = digits.IMAGES, np.int32(digits.LABELS)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss_fn)(params, batch), state)
        return optax.apply_updates(params, updates), state

    def train(epochs):
        nonlocal params, state
        for _ in range(epochs):
            order = random.permutation(len(labels))
            for start in range(0, len(order), digits.BATCH):
                rows = order[start : start + digits.BATCH]
                params, state = step(params, state, (images[rows], labels[rows]))
        return jax.block_until_ready(state)[0].count

    return train


def with_treadle(directory):
    learner = treadle.jax.Learner(initial(), optax.adam(digits.RATE), loss_fn)
    return digits.fitter(learner, directory)


def measure(quick):
    epochs, rounds = (2, 1) if quick else (digits.EPOCHS, 15)
    peer = f"Keras's {on_keras.GROUPED}"
    loops = {
        "Bare jitted loop": bare,
        "Treadle": with_treadle,
        peer: on_keras.LOOPS[on_keras.GROUPED],
    }
    cold, warm, host = digits.cold_and_warm(
        "Digits on JAX", loops, epochs, rounds, forget=jax.clear_caches, slow=[peer]
    )
    yield from (cold, warm)
    yield cold.at_most(1.0, "Digits on JAX, against a bare jitted loop, both compiling")
    own, least = (
        1e6 * statistics.median(host.taken(name)) / (epochs * digits.STEPS_PER_EPOCH)
        for name in ("Treadle", "Bare jitted loop")
    )
    measured = f"{own:.0f} µs, and {least:.0f} µs in the bare loop"
    yield Target("The host's time for a step of that, once compiled", "none", measured, None)
