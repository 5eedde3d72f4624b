import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.flax import load_file
from safetensors.numpy import save_file

import treadle
import treadle.jax

from tests.jax.problems import (
    bits,
    network,
    noisy,
    one_variable,
    plain_loss,
    points,
    squared_error,
)
from tests.support.compare import assert_same_run, checkpoints, contents


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_run_in_three_launches_has_the_bits_of_one(tmp_path, dtype):
    data = treadle.Batches(points(18), 6)
    for name, stops in (("whole", [8]), ("parts", [2, 6, 8])):
        for steps in stops:
            run, learner = noisy(tmp_path / name, params=network(dtype=dtype), train=data)
            run.fit(steps=steps, validate=None)
    assert run.restarts == 2
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    stored = load_file(checkpoints(tmp_path / "parts")[-1] / "model.safetensors")
    assert sorted(stored) == ["hidden.b", "hidden.w", "out", "state.mean"]
    assert stored["out"].dtype == learner.params["out"].dtype == dtype


def test_the_average_is_what_is_saved_and_what_the_best_weights_are(tmp_path):
    run, learner = one_variable(optimizer=optax.sgd(0.25), learner={"ema": 0.5}, directory=tmp_path)
    best = run.fit(steps=2, validate=treadle.every(steps=1), best=treadle.maximize("valid/loss"))
    # The weight goes 0, 0.5, 0.75.
    assert load_file(best.best.path / "model.safetensors")["w"] == 0.25
    with run.best_weights():
        assert learner.params["w"] == 0.25
        assert run.validate().metrics["valid/loss"] == 0.75**2
    assert learner.params["w"] == 0.75


def test_the_average_has_an_average_of_the_state_and_a_resume_keeps_both(tmp_path):
    def loss_fn(params, state, batch, key):
        new = {"w": params["w"], "calls": state["calls"] + 1, "mask": state["mask"]}
        return treadle.Loss(squared_error(params, batch, key), metrics={"lag": state["w"]}), new

    options = {"ema": 0.5, "state": {"w": 0.0, "calls": 0, "mask": -np.inf}}
    for steps in (2, 3):
        run, learner = one_variable(
            loss_fn, optimizer=optax.sgd(0.25), learner=options, directory=tmp_path
        )
        result = run.fit(steps=steps)
    # The weight goes 0, 0.5, 0.75, 0.875, and the state has it a step later.
    outside = {name: result.metrics[name] for name in ("valid/lag", "valid/loss")}
    assert outside == {"valid/lag": 0.5, "valid/loss": (1 - 0.6875) ** 2}
    with run.averaged_weights():
        assert learner.params == {"w": 0.6875}
        assert learner.state == {"w": 0.5, "calls": 3, "mask": -np.inf}
        assert outside.items() <= run.validate().metrics.items()
    assert (learner.params["w"], learner.state["w"]) == (0.875, 0.75)
    assert load_file(checkpoints(tmp_path)[-1] / "model.safetensors")["state.w"] == 0.5


def test_a_key_may_live_in_the_state(tmp_path):
    def loss_fn(params, state, batch, key):
        return params["w"], {"key": jax.random.split(state["key"])[0]}

    def launch():
        params, state = {"w": 0.0}, {"key": jax.random.key(3)}
        learner = treadle.jax.Learner(params, optax.sgd(0.1), loss_fn, state=state)
        return treadle.Run(learner, treadle.Batches([1], 1), directory=tmp_path, sinks=[]), learner

    launch()[0].fit(steps=1)
    _, learner = launch()
    assert learner.params == {"w": pytest.approx(-0.1)}
    assert learner.state["key"] == jax.random.split(jax.random.key(3))[0]


def test_a_tracked_object_may_hold_arrays_and_keys(tmp_path):
    class Holder(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    run, _ = one_variable(directory=tmp_path)
    run.track("held", Holder(key=jax.random.key(1), half=jnp.ones(2, jnp.bfloat16)))
    run.fit(steps=1)
    held = one_variable(directory=tmp_path)[0].track("held", Holder())
    assert held["key"] == jax.random.key(1)
    assert bits(held["half"]) == bits(jnp.ones(2, jnp.bfloat16))


RATES = {
    "number": optax.sgd,
    "schedule": lambda rate: optax.sgd(optax.constant_schedule(rate)),
    "function": lambda rate: optax.sgd(lambda count: rate),
    "injected": optax.inject_hyperparams(optax.sgd),
    "chained": lambda rate: optax.chain(optax.clip(9), optax.inject_hyperparams(optax.sgd)(rate)),
    "wrapped": lambda rate: optax.MultiSteps(optax.sgd(rate), 1),
}


@pytest.mark.parametrize("make", RATES.values(), ids=RATES)
def test_another_learning_rate_cannot_resume_and_wins_under_start_from(tmp_path, make):
    one_variable(optimizer=make(0.1), directory=tmp_path)[0].fit(steps=1, validate=None)
    before = contents(tmp_path)
    with pytest.raises(treadle.UsageError, match=r"learning_rate.* was 0.1 and is now 0.25"):
        one_variable(optimizer=make(0.25), directory=tmp_path)
    assert contents(tmp_path) == before
    run, learner = one_variable(optimizer=make(0.25), start_from=tmp_path)
    run.train(1)
    assert (run.step, learner.params["w"]) == (2, pytest.approx(0.2 + 0.25 * 2 * 0.8))


def small(optimizer=None, params=None, **options):
    learner = treadle.jax.Learner(params or network(), optimizer or optax.adam(0.1), plain_loss)
    return treadle.Run(learner, treadle.Batches(points(), 11), sinks=[], **options), learner


def test_other_changes_cannot_resume(tmp_path):
    small(directory=tmp_path)[0].fit(steps=1)
    for change, message in (
        ({"optimizer": optax.adam(0.1, b1=0.5)}, "b1 of scale_by_adam was 0.9 and is now 0.5"),
        ({"optimizer": optax.sgd(0.1)}, "was 'scale_by_adam, scale_by_learning_rate' and is now"),
        ({"params": network(width=3)}, r"shape of hidden.b was \[8\] and is now \[3\]"),
        ({"params": network() | {"more": 1.0}}, "more is not stored"),
    ):
        with pytest.raises(treadle.UsageError, match=message):
            small(directory=tmp_path, **change)


def test_weights_alone_start_a_fresh_run(tmp_path):
    run, trained = small(directory=tmp_path / "run")
    run.fit(steps=2)
    run, learner = small(optax.sgd(0.1), start_from=treadle.weights(tmp_path / "run"))
    assert (run.step, bits(learner.params)) == (0, bits(trained.params))
    save_file({"w": np.array(3, np.float64)}, tmp_path / "w.safetensors")
    start = treadle.weights(tmp_path / "w.safetensors")
    run, learner = one_variable(learner={"ema": 0.9}, start_from=start)
    assert bits(learner.params) == bits(np.float32(3))
    assert run.validate().metrics["valid/loss"] == 4


FREEZING = {
    "partition": optax.multi_transform(
        {"on": optax.sgd(0.1), "off": optax.set_to_zero()}, {"base": "off", "w": "on"}
    ),
    "chain": optax.chain(optax.sgd(0.1), optax.freeze({"base": True, "w": False})),
}


def partly_frozen(directory, optimizer, first=-0.0, **options):
    params = {"base": np.full(1 << 14, first, np.float32), "w": 0.0}
    learner = treadle.jax.Learner(
        params, optimizer, lambda p, batch, key: p["base"].sum() + p["w"], **options
    )
    return treadle.Run(learner, treadle.Batches([1], 1), directory=directory, sinks=[]), learner


@pytest.mark.parametrize(("name", "ema"), [("partition", None), ("chain", 0.5)])
def test_parameters_that_optax_sets_to_zero_are_stored_once(tmp_path, name, ema):
    for steps, first in ((2, -0.0), (3, 7.0)):
        run, learner = partly_frozen(tmp_path, FREEZING[name], first, ema=ema)
        run.fit(steps=steps, checkpoint=treadle.every(steps=1))
    assert bits(learner.params["base"]) == bits(np.full(1 << 14, -0.0, np.float32))
    assert learner.params["w"] == pytest.approx(-0.3)
    large = [file for file in tmp_path.rglob("*.safetensors") if file.stat().st_size > 1 << 16]
    assert [file.parent.name for file in large] == ["frozen"]


def test_a_parameter_that_is_only_masked_out_moves_and_is_in_every_checkpoint(tmp_path):
    # `masked` leaves the other updates as they are, which is the gradient.
    optimizer = optax.masked(optax.sgd(0.1), {"base": False, "w": True})
    run, _ = partly_frozen(tmp_path, optimizer)
    run.fit(steps=2)
    assert set(load_file(checkpoints(tmp_path)[-1] / "model.safetensors")["base"].tolist()) == {2}
