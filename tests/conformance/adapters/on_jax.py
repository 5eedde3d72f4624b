"""The JAX learner."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import treadle
import treadle.jax

from tests.conformance.contract import Built

VARIANTS = {"jax": {"JAX_PLATFORMS": "cpu"}}
SECOND_MOMENT = "nu"


def build(problem):
    def noisy(x, running, key):
        mean = x.mean(0)
        x = jnp.tanh((x - mean) * jax.lax.rsqrt(x.var(0) + 1e-5))
        return x * jax.random.bernoulli(key, 0.75, x.shape) / 0.75, 0.9 * running + 0.1 * mean

    def loss_fn(params, state, batch, key):
        x, y, *mask = batch
        means = list(state)
        for place, (kernel, bias) in enumerate(params):
            if place and problem.noisy:
                x, means[place - 1] = noisy(x, state[place - 1], jax.random.fold_in(key, place))
            elif place:
                x = jnp.tanh(x)
            x = x @ kernel if bias is None else x @ kernel + bias
        errors = ((x - y) ** 2).mean(-1)
        metrics = problem.report(y) if problem.report else None
        if not problem.masked:
            return treadle.Loss(errors.mean(), metrics=metrics), means
        tokens = mask[0].sum()
        return treadle.Loss((errors * mask[0]).sum() / tokens, tokens, metrics), means

    learner = treadle.jax.Learner(
        list(problem.layers),
        {"sgd": optax.sgd, "adam": optax.adam}[problem.optimizer](problem.rate),
        loss_fn,
        state=[np.zeros(len(k), np.float32) for k, _ in problem.layers[1:] if problem.noisy],
        diagnostics=problem.diagnostics,
    )
    names = [(f"{i}.0", None if b is None else f"{i}.1") for i, (_, b) in enumerate(problem.layers)]
    return Built(learner, lambda: jax.tree.map(np.asarray, learner.params), names)
