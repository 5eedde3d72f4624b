"""Skipping steps, scaling the rate and changing settings, with Optax's optimizers."""

import jax
import numpy as np
import optax
import pytest
from optax import contrib

import treadle
import treadle.jax

from tests.jax.problems import bits, one_variable, squared_error
from tests.support.stepping import go_back, make_steps

BATCH = (np.ones(4, np.float32),) * 2
HALVING = optax.exponential_decay(0.1, 1, 0.5)


def learner_of(optimizer, loss_fn=squared_error):
    return treadle.jax.Learner({"w": np.float32(0), "v": np.float32(1)}, optimizer, loss_fn)


@pytest.mark.parametrize("adam", [optax.adam, optax.inject_hyperparams(optax.adam)])
def test_a_skipped_step_moves_the_schedule_and_not_the_bias_correction(adam):
    learner = learner_of(adam(HALVING))
    make_steps(learner, BATCH, [1, 2, 3], skipped=[1, 2])
    # Adam's first update is as long as its rate.
    assert learner.params["w"] == pytest.approx(0.025, rel=1e-4)


def test_a_schedule_that_counts_every_second_step_skips_at_that_pace():
    learner = learner_of(optax.MultiSteps(optax.sgd(HALVING), 2))
    make_steps(learner, BATCH, range(1, 7), skipped=range(1, 5))
    assert learner.params["w"] == pytest.approx(2 * 0.025)


def beside_schedule_free(rate):
    groups = {"free": contrib.schedule_free_sgd(rate), "plain": optax.sgd(rate)}
    return optax.partition(groups, {"w": "free", "v": "plain"})


@pytest.mark.parametrize("make", [optax.inject_hyperparams(optax.adamw), beside_schedule_free])
def test_a_scale_acts_as_another_rate_and_a_new_one_compiles_nothing(make):
    traces = []

    def loss_fn(params, batch, key):
        traces.append(None)
        return squared_error(params, batch, key) + params["v"] ** 2

    scaled, halved = learner_of(make(0.2), loss_fn), learner_of(make(0.1), loss_fn)
    scaled.set_lr_scale(0.5)
    assert make_steps(scaled, BATCH, range(1, 5)) == make_steps(halved, BATCH, range(1, 5))
    np.testing.assert_allclose(*(jax.tree.leaves(e.params) for e in (scaled, halved)), rtol=1e-5)
    count = len(traces)
    scaled.set_lr_scale(0.3)
    make_steps(scaled, BATCH, [5])
    assert len(traces) == count


def test_an_optimizer_without_a_rate_is_not_scaled():
    with pytest.raises(treadle.UsageError, match="COCOB optimizer cannot be scaled"):
        learner_of(contrib.cocob()).set_lr_scale(0.5)


def test_an_injected_setting_can_be_changed_unless_a_schedule_sets_it(tmp_path):
    def made(decay, **options):
        optimizer = optax.inject_hyperparams(optax.adamw)(HALVING, weight_decay=decay)
        return one_variable(optimizer=optimizer, directory=tmp_path, **options)

    run, live = made(0.1)
    run.train(2)
    path = run.checkpoint().path
    resumed = made(0.3, allow_changes=True)[1]
    assert {"learning_rate", "weight_decay"} & set(live.changeable()) == {"weight_decay"}
    live.change({"weight_decay": 0.3})
    assert live.settings() == resumed.settings()
    assert bits(live.opt_state) == bits(resumed.opt_state)
    go_back(live, path)
    assert bits(live.opt_state) == bits(resumed.opt_state)
