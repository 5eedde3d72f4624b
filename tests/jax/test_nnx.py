"""Flax NNX's objects, which change in place."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import treadle
import treadle.jax

from tests.jax.problems import bits, one_variable, points


class Scale(nnx.Module):
    def __init__(self):
        self.factor, self.negated = nnx.Param(jnp.ones(())), False

    def __call__(self, x):
        return (-1 if self.negated else 1) * self.factor[...] * x


def with_a_target(**options):
    """Each step adds the target's factor to the weight, which a handler copies every other step."""
    inner = Scale()
    target = nnx.Sequential(inner)
    run, learner = one_variable(
        lambda params, batch, key: -target(params["w"]), optimizer=optax.sgd(1.0), **options
    )
    run.on("step", every=2)(lambda run: nnx.update(inner, {"factor": learner.params["w"]}))
    return run, learner, inner


@pytest.mark.parametrize("launches", [[5], [3, 5]])
def test_a_target_network_that_a_handler_updates_counts_and_resumes(tmp_path, launches):
    for steps in launches:
        run, learner, _ = with_a_target(directory=tmp_path)
        run.fit(steps=steps, validate=None)
    assert learner.params["w"] == 1 + 1 + 2 + 2 + 6


def test_a_flag_of_a_target_network_counts_from_the_next_step():
    run, learner, inner = with_a_target()
    run.train(1)
    inner.negated = True
    run.train(1)
    assert learner.params["w"] == 1 - 1


def test_a_target_network_may_give_its_memory_to_its_update():
    run, learner, inner = with_a_target()
    run.train(1)
    inner.factor.set_value(jax.jit(lambda x: 3 * x, donate_argnums=0)(inner.factor.get_value()))
    run.train(1)
    assert learner.params["w"] == 1 + 3


def network(width=3):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


@nnx.jit
def train(model, optimizer, x):
    loss, gradient = nnx.value_and_grad(lambda model: jnp.mean((model(x) - 1) ** 2))(model)
    optimizer.update(model, gradient)
    return {"loss": loss}


def held(*nodes):
    leaves = jax.tree.leaves(nnx.state(nodes))
    keys = (jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves)
    return bits([leaf for leaf, is_key in zip(leaves, keys, strict=True) if not is_key])


def plain_run(model, optimizer, *, tracked=False, measures=True, **options):
    def measure(x):
        model(x)  # It draws, and moves the statistics.
        model.eval()
        return {"loss": model(x).mean()}

    learner = treadle.Function(
        lambda x: train(model, optimizer, x), eval_fn=measure if measures else None
    )
    data = treadle.Batches(points(4)[0], batch_size=4, shuffle=False)
    run = treadle.Run(learner, data, data, sinks=[], **options)
    if tracked:
        run.track("model", model)
        run.track("optimizer", optimizer)
    return run


@pytest.mark.parametrize("tracked", [False, True])
def test_a_plain_function_that_validates_and_resumes_ends_as_a_plain_loop(tmp_path, tracked):
    expected = network()
    for _ in range(4):
        train(*expected, points(4)[0])
    for steps in (2, 4):
        made = network()
        plain_run(*made, tracked=tracked, directory=tmp_path).fit(steps=steps)
    assert held(*made) == held(*expected)


@pytest.mark.parametrize("tracked", [False, True])
def test_a_validation_that_trains_is_refused(tracked):
    run = plain_run(*network(), tracked=tracked, measures=False)
    with pytest.raises(treadle.UsageError, match=r"A validation changed fn\.(model|optimizer)\."):
        run.fit(steps=1)


@pytest.mark.parametrize("tracked", [False, True])
def test_stored_weights_of_another_shape_are_refused(tmp_path, tracked):
    plain_run(*network(), tracked=tracked, directory=tmp_path).fit(steps=1, validate=None)
    with pytest.raises(treadle.UsageError, match=r"stored NNX .*\(3,\).*\(2,\)"):
        plain_run(*network(2), tracked=tracked, directory=tmp_path).fit(steps=2)


def test_a_metric_keeps_what_training_added_and_shows_a_handler_the_validation(tmp_path):
    def launch(steps):
        total, seen = nnx.metrics.Average(), []
        learner = treadle.Function(
            lambda x: total.update(values=1.0), eval_fn=lambda x: total.update(values=5.0)
        )
        data = treadle.Batches(np.ones(1), batch_size=1)
        run = treadle.Run(learner, data, data, directory=tmp_path, sinks=[])
        run.on("validation")(lambda run: seen.append(float(total.compute())))
        run.fit(steps=steps)
        return seen[-1]

    assert (launch(1), launch(3)) == ((1 + 5) / 2, (1 + 1 + 1 + 5) / 4)
