"""A JAX run that is launched again with another rate."""

import optax
import pytest

import treadle

from tests.jax.problems import one_variable

inject = optax.inject_hyperparams


def launch(directory, optimizer, steps, **options):
    run, learner = one_variable(
        lambda params, batch, key: -params["w"], optimizer=optimizer, directory=directory, **options
    )
    run.fit(steps=steps, validate=None)
    return learner


def test_a_schedule_may_change_only_in_steps_that_are_still_to_come(tmp_path):
    def halved_at(count):
        return optax.sgd(optax.piecewise_constant_schedule(1.0, {count: 0.5}))

    launch(tmp_path, halved_at(4), 3)
    assert launch(tmp_path, halved_at(5), 6).params["w"] == 5.5
    with pytest.raises(treadle.UsageError, match="rate"):
        launch(tmp_path, halved_at(2), 7)


def test_a_change_that_is_allowed_replaces_what_the_optimizers_state_holds(tmp_path):
    launch(tmp_path, inject(optax.sgd)(1.0), 2)
    assert launch(tmp_path, inject(optax.sgd)(0.25), 3, allow_changes=True).params["w"] == 2.25
    assert launch(tmp_path, inject(optax.sgd)(0.25), 4).params["w"] == 2.5
