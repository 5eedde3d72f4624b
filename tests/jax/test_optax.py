"""Optax's less common optimizers and its wrappers: a plain loop's result, or a refusal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from safetensors.flax import load_file

import treadle
import treadle.jax

from tests.jax.problems import bits, one_variable

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
START = {"w": np.full((3, 2), 0.5, np.float32), "b": np.ones(2, np.float32)}
SAM = contrib.sam(optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.1)))


def loss_fn(params, x, key=None):
    return jnp.mean((x @ params["w"] + params["b"] - 2) ** 2)


def launch(optimizer, params=START, loss=loss_fn, learner=None, **options):
    made = treadle.jax.Learner(params, optimizer, loss, **learner or {})
    data = treadle.Batches(X, 8, shuffle=False)
    return treadle.Run(made, data, data, sinks=[], **options), made


def plain_loop(optimizer, steps, loss=loss_fn, *, takes_loss=False):
    @jax.jit
    def step(params, state):
        value, gradient = jax.value_and_grad(loss)(params, X)
        extra = {"value": value} if takes_loss else {}
        updates, state = optimizer.update(gradient, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jnp.asarray, START)
    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


@pytest.mark.parametrize(
    ("optimizer", "takes_loss"),
    [
        (optax.chain(optax.clip(1.0), SAM), False),
        (optax.MultiSteps(contrib.momo(), 2), True),
        (optax.apply_if_finite(contrib.prodigy(), 2), False),
    ],
    ids=["sam", "momo", "prodigy"],
)
def test_a_wrapped_optimizer_gets_the_loss_only_if_it_takes_it(optimizer, takes_loss):
    run, learner = launch(optimizer)
    run.train(4)
    assert_close(learner.params, plain_loop(optimizer, 4, takes_loss=takes_loss)[0])


def test_a_step_is_not_skipped_for_nans_that_the_optimizer_removes():
    def partly_nan(params, x, key=None):
        return loss_fn(params, x) + jnp.sqrt(0 * params["b"][0])

    optimizer = optax.chain(optax.zero_nans(), optax.sgd(0.1))
    run, learner = launch(optimizer, loss=partly_nan)
    assert run.train(3).metrics["train/skipped"] == 0
    assert_close(learner.params, plain_loop(optimizer, 3, partly_nan)[0])


def test_lookahead_trains_its_fast_parameters():
    params = optax.LookaheadParams.init_synced(0.0)
    run, learner = launch(optax.lookahead(optax.sgd(1.0), 2, 0.25), params, lambda p, x, k: -p.fast)
    run.train(3)
    assert learner.params == (1.5, 0.5)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.lookahead(optax.sgd(1.0), 2, 0.5), "LookaheadParams.init_synced"),
        (contrib.dpsgd(0.1, 1.0, 0.1, 0), "a gradient for each sample"),
        (contrib.sophia(0.1), "calls the loss itself"),
        (contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True), "opaque_mode=False"),
        (optax.flatten(contrib.schedule_free_sgd(0.1)), "around optax.flatten"),
    ],
    ids=["lookahead", "dpsgd", "sophia", "opaque sam", "flattened"],
)
def test_an_optimizer_that_needs_more_than_a_step_gives_is_refused_at_once(optimizer, message):
    with pytest.raises(treadle.UsageError, match=message):
        treadle.jax.Learner(START, optimizer, loss_fn)


def test_a_schedule_free_optimizer_exports_its_evaluation_point_and_resumes_exactly(tmp_path):
    groups = {"w": contrib.schedule_free_adamw(0.1), "b": optax.sgd(0.1)}
    optimizer = optax.chain(optax.clip(1.0), optax.partition(groups, {"w": "w", "b": "b"}))
    params, state = plain_loop(optimizer, 6)
    z = state[1].inner_states["w"].inner_state.z["w"]
    point = params | {"w": (params["w"] - 0.1 * z) / 0.9}
    assert abs(point["w"] - params["w"]).max() > 0.01

    whole, unbroken = launch(optimizer)
    whole.train(6)
    for steps in (3, 6):
        run, learner = launch(optimizer, directory=tmp_path)
        result = run.fit(steps=steps, best=treadle.minimize("valid/loss"))
    assert bits(learner.params) == bits(unbroken.params)
    assert result.metrics["valid/loss"] == pytest.approx(float(loss_fn(point, X)), rel=1e-4)
    assert_close(load_file(result.best.path / "model.safetensors"), point)
    with run.averaged_weights():
        assert_close(learner.params, point)
        assert run.validate().metrics["valid/loss"] == result.metrics["valid/loss"]


def test_an_average_over_a_schedule_free_optimizer_is_one_of_its_evaluation_points():
    optimizer = contrib.schedule_free_sgd(0.1)
    run, learner = launch(optimizer, learner={"ema": 0.0})
    run.train(4)
    params, state = plain_loop(optimizer, 4)
    with run.averaged_weights():
        assert_close(learner.params, contrib.schedule_free_eval_params(state, params))


INJECTED = optax.inject_hyperparams(optax.sgd)(0.5)
PLATEAU = contrib.reduce_on_plateau(factor=0.5, patience=1, rtol=0.5)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(INJECTED, optax.scale(0.5), optax.scale_by_schedule(lambda n: 1 / (n + 1))),
        optax.apply_if_finite(optax.named_chain(("sgd", INJECTED), ("less", PLATEAU)), 1),
        optax.inject_hyperparams(
            lambda learning_rate: optax.chain(optax.sgd(learning_rate), PLATEAU)
        )(0.5),
        optax.partition({0: INJECTED, 1: optax.chain(INJECTED, PLATEAU)}, {"w": 0}),
    ],
    ids=["scaled", "plateau", "plateau inside", "plateau in another group"],
)
def test_the_rate_that_is_reported_is_how_far_a_gradient_of_one_moves_a_weight(optimizer):
    run, learner = one_variable(lambda params, batch, key: params["w"] + 100, optimizer=optimizer)
    for _ in range(4):
        before, rate = learner.params["w"], run.train(1).metrics["train/lr"]
        assert rate == pytest.approx(float(before - learner.params["w"]), rel=1e-5)


def test_a_plateau_gets_the_loss_through_wrappers_that_drop_it():
    accumulating = optax.MultiSteps(optax.chain(optax.sgd(0.1), PLATEAU), 2)
    run, learner = launch(optax.apply_if_finite(optax.chain(accumulating), 1))
    run.train(8)
    params, state = plain_loop(accumulating, 8, takes_loss=True)
    assert state.inner_opt_state[1].scale < 1
    assert_close(learner.params, params)


def test_a_scheduler_on_a_metric_lowers_the_rate_until_min_lr_ends_the_fit():
    scheduler = {"scheduler": treadle.on_metric(PLATEAU, "valid/loss")}
    run, learner = launch(INJECTED, loss=lambda p, x, k: p["b"][0] + 100, learner=scheduler)
    result = run.fit(min_lr=0.1)
    assert (result.reason, result.step, result.metrics["train/lr"]) == ("min_lr", 4, 0.125)
    assert learner.params["b"][0] == 1 - 0.5 - 0.5 - 0.25 - 0.125


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "message"),
    [
        (INJECTED, PLATEAU, "a scheduler follows a metric"),
        (INJECTED, treadle.on_metric(optax.scale(0.5), "valid/loss"), "take the metric as value="),
        (INJECTED, treadle.on_metric(PLATEAU, "loss"), "no validation reports"),
        (optax.chain(INJECTED, PLATEAU), treadle.on_metric(PLATEAU, "valid/loss"), "also a part"),
    ],
)
def test_a_scheduler_that_cannot_follow_its_metric_is_refused(optimizer, scheduler, message):
    with pytest.raises(treadle.UsageError, match=message):
        launch(optimizer, learner={"scheduler": scheduler})


def test_a_handlers_change_to_the_optimizers_state_counts_and_resumes(tmp_path):
    def start():
        run, learner = launch(INJECTED, loss=lambda p, x, k: p["b"][0], directory=tmp_path)

        @run.on("step")
        def change(run):
            if run.step == 1:
                learner.opt_state = optax.tree.set(learner.opt_state, learning_rate=0.25)
            elif run.step == 2:
                learner.opt_state.hyperparams["learning_rate"] /= 2

        return run, learner

    run, learner = start()
    first = learner.opt_state
    run.fit(steps=2, validate=None)
    run, learner = start()
    run.fit(steps=4, validate=None)
    assert learner.params["b"][0] == 1 - 0.5 - 0.25 - 0.125 - 0.125
    assert (first.count, learner.opt_state.count) == (0, 4)
