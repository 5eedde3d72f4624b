"""Small JAX problems, and runs over them. Nothing here imports PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import treadle
import treadle.jax


def squared_error(params, batch, key):
    x, y = batch
    return jnp.mean((params["w"] * x - y) ** 2)


def one_variable(loss_fn=squared_error, *, optimizer=None, learner=None, **options):
    """x = y = 1 and one weight from 0: after n steps it is 1 - 0.998**n. Returns (run, learner)."""
    made = treadle.jax.Learner(
        {"w": jnp.zeros(())}, optimizer or optax.sgd(0.001), loss_fn, **learner or {}
    )
    data = treadle.Batches((np.ones(64, np.float32), np.ones(64, np.float32)), batch_size=4)
    return treadle.Run(made, **{"train": data, "valid": data, "sinks": [], **options}), made


def points(count=22, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    return x, (x[:, 0] + x[:, 1] > 0).astype(np.int32)


def network(seed=0, width=8, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return {
        "hidden": {"w": rng.normal(size=(4, width)).astype(dtype), "b": np.zeros(width, dtype)},
        "out": (rng.normal(size=(width, 2)) / width**0.5).astype(dtype),
    }


def hidden(params, x):
    return jnp.tanh(x @ params["hidden"]["w"] + params["hidden"]["b"])


def cross_entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def plain_loss(params, batch, key):
    return cross_entropy(hidden(params, batch[0]) @ params["out"], batch[1])


def noisy_loss(params, state, batch, key):
    """It has a running mean, and draws random numbers."""
    x, y = batch
    features = hidden(params, x - state["mean"])
    logits = (features * jax.random.bernoulli(key, 0.8, features.shape)) @ params["out"]
    accuracy = (logits.argmax(-1) == y).mean()
    loss = treadle.Loss(cross_entropy(logits, y), metrics={"accuracy": accuracy})
    return loss, {"mean": 0.9 * state["mean"] + 0.1 * x.mean(0)}


def noisy(directory=None, *, params=None, optimizer=None, learner=None, **options):
    """Four steps an epoch, with all that a resume could get wrong. Returns (run, learner)."""
    made = treadle.jax.Learner(
        network() if params is None else params,
        optimizer or optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.01, 0, 100)),
        noisy_loss,
        **{
            "state": {"mean": np.zeros(4, np.float32)},
            "clip_norm": 1,
            "ema": 0.9,
            **(learner or {}),
        },
    )
    options = {
        "train": treadle.Batches(points(), batch_size=6),
        "valid": treadle.Batches(points(12, seed=1), 8, micro_batch_size=4),
        "sinks": [],
        **options,
    }
    return treadle.Run(made, directory=directory, **options), made


def bits(tree):
    return [(str(leaf.dtype), np.asarray(leaf).tobytes()) for leaf in jax.tree.leaves(tree)]
