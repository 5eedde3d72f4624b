"""Whole programs, written as each library's guides would: against their own loops, and resumed."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from safetensors.numpy import load_file

import treadle
import treadle.jax

from tests.jax.problems import bits, cross_entropy

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.normal(size=(8, 3, 3, 1)).astype("f"), RNG.integers(0, 2, 8)
BATCHES = [(IMAGES[:4], LABELS[:4]), (IMAGES[4:], LABELS[4:])]


def fit(make, directory, launches):
    for epochs in launches:
        learner = make()
        data = treadle.Batches((IMAGES, LABELS), 4, shuffle=False)
        run = treadle.Run(learner, data, data, directory=directory, sinks=[])
        result = run.fit(epochs=epochs, best=treadle.minimize("valid/loss"))
    return learner, result


def arrays(tree):
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return [leaf for leaf in leaves if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)]


def assert_close(found, expected):
    for a, b in zip(arrays(found), arrays(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def with_keys(loss_fn, keys):
    """It notes the key of each pass, so that a plain loop can draw the same numbers."""

    def noting(*arguments):
        jax.debug.callback(
            lambda words: keys.append(words.copy()), jax.random.key_data(arguments[-1])
        )
        return loss_fn(*arguments)

    return noting


def numpy_init(key, shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape) / 2, dtype)


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 2, (2, 2), use_bias=False, kernel_init=numpy_init, rngs=rngs)
        self.norm = nnx.BatchNorm(2, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.25)
        self.out = nnx.Linear(18, 2, kernel_init=numpy_init, rngs=rngs)

    def __call__(self, x, rngs=None):
        x = self.dropout(nnx.relu(self.norm(self.conv(x))), rngs=rngs)
        return self.out(x.reshape(len(x), -1))


def test_an_nnx_program_gives_its_own_loops_result_and_resumes_to_the_bit(tmp_path):
    def loss_fn(model, batch, key):
        return cross_entropy(model(batch[0], nnx.Rngs(dropout=key)), batch[1])

    def parts():
        model = CNN(nnx.Rngs(0))
        decayed = nnx.map_state(lambda _, p: p.ndim > 1, nnx.state(model, nnx.Param))
        return model, nnx.Optimizer(
            model, optax.adamw(0.05, weight_decay=0.5, mask=decayed), wrt=nnx.Param
        )

    def make():
        return treadle.jax.Learner(*parts(), with_keys(loss_fn, keys), eval_fn=loss_fn)

    @nnx.jit
    def train_step(model, optimizer, batch, key):
        optimizer.update(model, nnx.grad(loss_fn)(model, batch, key))

    keys = []
    learner, result = fit(make, tmp_path / "whole", [2])
    model, optimizer = parts()
    for batch, words in zip(2 * BATCHES, keys, strict=True):
        train_step(model, optimizer, batch, jax.random.wrap_key_data(words))
    assert_close(nnx.state(learner.model), nnx.state(model))
    model.eval()
    learner.model.eval()
    for each in (model, learner.model):
        loss = nnx.jit(lambda model: cross_entropy(model(IMAGES), LABELS))(each)
        np.testing.assert_allclose(result.metrics["valid/loss"], loss, rtol=1e-4)
    assert {"conv.kernel", "norm.mean"} < load_file(result.best.path / "model.safetensors").keys()

    resumed, _ = fit(make, tmp_path / "resumed", [1, 2])
    assert bits(nnx.state(resumed.model)) == bits(nnx.state(learner.model))


class Classifier(eqx.Module):
    layers: eqx.nn.Sequential
    order: jax.Array
    scale: float

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.order, self.scale = jnp.asarray(np.arange(8, -1, -1)), 2.0
        self.layers = eqx.nn.Sequential(
            [
                eqx.nn.Linear(9, 9, use_bias=False, key=first),
                eqx.nn.BatchNorm(9, axis_name="batch", momentum=0.5, mode="ema"),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.Dropout(0.25),
                eqx.nn.Linear(9, 2, key=second),
            ]
        )

    def __call__(self, x, state, key):
        return self.layers(self.scale * x.ravel()[self.order], state, key=key)


def classify(model, state, batch, key):
    each = jax.vmap(model, axis_name="batch", in_axes=(0, None, 0), out_axes=(0, None))
    logits, state = each(batch[0], state, jax.random.split(key, len(batch[0])))
    return cross_entropy(logits, batch[1]), state


def test_an_equinox_program_gives_its_own_loops_result_and_resumes_to_the_bit(tmp_path):
    model, state = eqx.nn.make_with_state(Classifier)(jax.random.key(0))
    optimizer, keys = optax.adam(0.05), []

    def make(**options):
        noting = with_keys(classify, keys)
        return treadle.jax.Learner(
            model, optimizer, noting, eval_fn=classify, state=state, **options
        )

    @eqx.filter_jit
    def make_step(model, state, moments, batch, key):
        gradient, state = eqx.filter_grad(classify, has_aux=True)(model, state, batch, key)
        updates, moments = optimizer.update(gradient, moments)
        return eqx.apply_updates(model, updates), state, moments

    learner, result = fit(make, tmp_path / "whole", [2])
    own = model, state, optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    for batch, words in zip(2 * BATCHES, keys, strict=True):
        own = make_step(*own, batch, jax.random.wrap_key_data(words))
    assert_close((learner.model, learner.state, learner.opt_state), own)
    inference = eqx.nn.inference_mode(own[0])
    loss, _ = eqx.filter_jit(classify)(inference, own[1], (IMAGES, LABELS), jax.random.key(0))
    np.testing.assert_allclose(result.metrics["valid/loss"], loss, rtol=1e-4)
    stored = load_file(result.best.path / "model.safetensors")
    assert {"layers.layers.0.weight", "order", "state.0"} < stored.keys()

    resumed, _ = fit(make, tmp_path / "resumed", [1, 2])
    assert bits(arrays((resumed.model, resumed.state))) == bits(
        arrays((learner.model, learner.state))
    )

    # Its BatchNorm cannot mix types, so only the products are rounded.
    _, rounded = fit(lambda: make(precision="bf16"), tmp_path / "bf16", [2])
    assert 1e-5 < abs(rounded.metrics["valid/loss"] / loss - 1) < 0.1


def test_a_linen_program_with_a_plateau_gives_its_own_loops_result_and_resumes(tmp_path):
    model = linen.Dense(2, kernel_init=numpy_init)
    params = model.init(jax.random.key(0), np.zeros(9, "f"))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.5))
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=2, rtol=0.9)
    traces = []

    def loss_fn(params, batch, key=None):
        traces.append(None)
        return cross_entropy(model.apply(params, batch[0].reshape(-1, 9)), batch[1])

    def make():
        scheduler = treadle.on_metric(plateau, "valid/loss")
        return treadle.jax.Learner(params, optimizer, loss_fn, scheduler=scheduler)

    @jax.jit
    def epoch(params, moments, watched):
        for batch in BATCHES:
            updates, moments = optimizer.update(jax.grad(loss_fn)(params, batch), moments)
            params = optax.apply_updates(params, optax.tree.scale(watched.scale, updates))
        value = loss_fn(params, (IMAGES, LABELS))
        return params, moments, plateau.update(params, watched, value=value)[1]

    learner, result = fit(make, tmp_path / "whole", [6])
    assert len(traces) == 2
    own = params, optimizer.init(params), plateau.init(params)
    for _ in range(6):
        own = epoch(*own)
    assert_close((learner.model, learner.opt_state), own[:2])
    np.testing.assert_allclose(result.metrics["train/lr"], 0.1 / 4)

    resumed, _ = fit(make, tmp_path / "resumed", [2, 6])
    assert bits(resumed.params) == bits(learner.params)
