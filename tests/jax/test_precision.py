"""Passes in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treadle
import treadle.jax

FINE = np.float32(1 + 2**-10)
"""In bfloat16 it is 1."""


def launch(loss_fn, precision="bf16", state=None, **options):
    learner = treadle.jax.Learner(
        {"w": np.full((2, 2), FINE)},
        optax.sgd(2**-12, 0.5),
        loss_fn,
        precision=precision,
        state=state,
    )
    wide = np.full((1, 2), FINE)
    data = treadle.Batches({"x": wide, "positions": wide, "y": np.float32([1001])}, 1)
    return treadle.Run(learner, data, data, sinks=[], **options), learner


def test_passes_are_rounded_and_weights_labels_positions_and_statistics_are_not():
    def loss_fn(params, state, batch, key):
        out = batch["x"] @ params["w"]
        assert out.dtype == jnp.bfloat16
        angles = jnp.einsum("bi,j->bij", batch["positions"], np.ones(1, "f"))
        treadle.log("angle", angles.max())
        inner = jax.jit(lambda x: x @ params["w"])(batch["positions"] * 1)
        metrics = {"y": batch["y"].sum(), "inner": inner.max()}
        return treadle.Loss(out.sum(), metrics=metrics), state + 2**-10

    run, learner = launch(loss_fn, state=1.0)
    for kind, metrics in (("train", run.train(1).metrics), ("valid", run.validate().metrics)):
        found = [metrics[f"{kind}/{name}"] for name in ("loss", "y", "angle", "inner")]
        assert found == [4, 1001, FINE, 2]
    assert (learner.params["w"] == FINE - 2**-12).all()
    assert learner.state == FINE
    assert learner.opt_state[0].trace["w"].dtype == np.float32


def test_code_that_cannot_mix_types_still_has_its_products_rounded():
    def loss_fn(params, batch, key):
        image = batch["x"].reshape(1, 2, 1) / 1
        first = jax.lax.conv(image, params["w"][..., None], (1,), "VALID")[..., 0]
        return jax.lax.scan(lambda x, _: (x @ params["w"], None), first, length=2)[0].sum()

    run, learner = launch(loss_fn)
    assert run.train(1).metrics["train/loss"] == 16
    assert (learner.params["w"] == FINE - 12 * 2**-12).all()


def test_another_precision_is_refused_on_a_resume_and_float16_always(tmp_path):
    def loss_fn(params, batch, key):
        return params["w"].sum()

    launch(loss_fn, jnp.bfloat16, directory=tmp_path)[0].fit(steps=1, validate=None)
    with pytest.raises(treadle.UsageError, match=r"precision.*bf16"):
        launch(loss_fn, None, directory=tmp_path)
    with pytest.raises(treadle.UsageError, match="no loss scaling"):
        launch(loss_fn, "fp16")


@pytest.mark.parametrize("wrapped", [lambda fn: fn, jax.jit], ids=["plain", "jitted"])
def test_a_loss_is_worked_out_in_float32_from_rounded_logits(wrapped):
    def loss_fn(params, batch, key):
        logits = batch["x"] @ params["w"]
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, np.array([0])).mean()
        return entropy - jax.nn.log_softmax(logits).mean() + jnp.mean(jax.nn.relu(logits) / 3)

    metrics = launch(wrapped(loss_fn))[0].train(1).metrics
    assert metrics["train/loss"] == pytest.approx(2 * np.log(2) + 2 / 3, rel=1e-6)
    assert metrics["train/grad_norm"] == pytest.approx(np.sqrt(2 * (1 + 4) / 9), rel=1e-2)


def test_the_gradients_of_a_frequent_token_and_of_a_long_loop_are_added_in_float32():
    def loss_fn(params, batch, key):
        rows = jnp.take(params["w"], np.zeros(1024, int), axis=0)
        inputs = jnp.tile(jnp.bfloat16([0, 1]), (1024, 1))
        _, outputs = jax.lax.scan(lambda _, x: (None, x @ params["w"]), None, inputs)
        return rows.sum() + outputs.sum()

    run, learner = launch(loss_fn)
    run.train(1)
    assert (learner.params["w"] == FINE - 1024 * 2**-12).all()


def test_a_factorization_gets_float32():
    run, _ = launch(lambda params, batch, key: jnp.linalg.cholesky(params["w"][:1, :1]).sum())
    assert run.train(1).metrics["train/loss"] == pytest.approx(FINE**0.5, rel=1e-6)


def test_rows_may_be_looked_up_under_explicit_axes():
    def loss_fn(params, batch, key):
        rows = params["w"].at[batch["y"].astype(int) % 2].get(out_sharding=jax.P("data"))
        return (rows @ params["w"]).sum()

    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((1,), ("data",), explicit, devices=jax.devices()[:1])):
        assert launch(jax.jit(loss_fn))[0].train(1).metrics["train/loss"] == 4
