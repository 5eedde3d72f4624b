"""What a launch tells of its optimizer and its layers, so that another can be told from it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import treadle
import treadle.jax

inject = optax.inject_hyperparams


def described(optimizer=None, loss_fn=lambda p, batch, key: 0, params=None, **options):
    params = {"a": 0.0, "b": 0.0} if params is None else params
    return treadle.jax.Learner(params, optimizer or optax.sgd(0.1), loss_fn, **options)


def differences(first, second):
    old, new = first.settings(), second.settings()
    names = {name: name.partition(" in Optax")[0].rstrip("'") for name in old.keys() & new.keys()}
    return {short: (old[n], new[n]) for n, short in names.items() if old[n] != new[n]}


def by_hand(decay):
    def update(gradient, state, params=None):
        state = jax.tree.map(lambda old, new: decay * old + new, state, gradient)
        return state, state

    return optax.GradientTransformation(optax.tree.zeros_like, update)


ADAM = "scale_by_adam, scale_by_learning_rate"
ADAMW = "scale_by_adam, add_decayed_weights, scale_by_learning_rate"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (optax.adam(0.1), optax.adamw(0.1), {"optimizer": (ADAM, ADAMW)}),
        (inject(optax.adam)(0.1), inject(optax.adamw)(0.1), {"optimizer": (ADAM, ADAMW)}),
        (
            optax.adamw(0.1, weight_decay=0.5),
            optax.adamw(0.1, b2=0.5, weight_decay=0.0),
            {"b2 of scale_by_adam": (0.999, 0.5), "weight_decay of add_decayed_weights": (0.5, 0)},
        ),
        (inject(optax.adam)(0.1), inject(optax.adam)(0.1, b1=0.5), {"b1": (0.9, 0.5)}),
        (
            optax.adamw(0.1, mask={"a": True, "b": False}),
            optax.adamw(0.1, mask=lambda params: {"a": True, "b": True}),
            {"mask of masked": ("1 False, 1 True", "2 True")},
        ),
        (
            optax.chain(by_hand(0.5), optax.scale(-1)),
            optax.chain(by_hand(0.0), optax.scale(-1)),
            {"size of the optimizer's updates for a trial gradient": pytest.approx((25.3, 23.2))},
        ),
        (optax.adam(0.1), optax.chain(optax.scale_by_adam(), optax.scale(-0.1)), {}),
        (
            optax.sgd(optax.warmup_cosine_decay_schedule(0, 1, 10, 100)),
            optax.sgd(optax.warmup_cosine_decay_schedule(0, 1, 10, 200)),
            {},
        ),
    ],
    ids=["adamw", "injected", "numbers", "held", "mask", "by hand", "spelt out", "longer"],
)
def test_another_optimizer_differs_in_just_what_was_changed(first, second, expected):
    assert differences(described(first), described(second)) == expected


def test_the_learners_own_arguments_are_settings():
    found = differences(described(), described(clip_norm=2, ema=0.5))
    assert found == {"clip_norm": (None, 2), "ema": (None, 0.5)}


RAMP = optax.linear_schedule(0, 1, 10)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.chain(optax.clip(1), optax.adam(RAMP)), [0, 0.4, 1]),
        (inject(optax.adam)(lambda count: jnp.minimum(count / 10, 1)), [0, 0.4, 1]),
        (optax.contrib.schedule_free(optax.sgd(RAMP), RAMP), [0, 0.4, 1]),
        (optax.MultiSteps(optax.sgd(RAMP), 2), [0, 0.2, 1]),
    ],
    ids=["chained", "injected", "schedule-free", "every other step"],
)
def test_the_schedule_gives_the_rate_of_any_step(optimizer, expected):
    steps = [1, 5, 10**9]
    rates = {step: [pytest.approx(rate)] for step, rate in zip(steps, expected, strict=True)}
    assert described(optimizer).schedule(steps) == rates


@dataclasses.dataclass(frozen=True)
class Options:
    dropout: float
    epochs: int


class Network(linen.Module):
    options: Options
    scale: float = 1.0

    @linen.compact
    def __call__(self, x):
        return self.scale * linen.Dropout(self.options.dropout, deterministic=False)(x)


def test_the_numbers_that_a_linen_model_reads_are_settings():
    def learner(model):
        return described(loss_fn=lambda p, batch, key: model.apply({}, batch, rngs=key).sum())

    found = differences(learner(Network(Options(0, 1))), learner(Network(Options(0.9, 2), 2.0)))
    assert found == {"model.options.dropout": (0, 0.9), "model.scale": (1, 2)}


def test_the_numbers_that_nnx_layers_were_given_are_settings():
    def learner(rate):
        layers = nnx.Linear(1, 1, rngs=nnx.Rngs(0), kernel_init=lambda *_: np.ones((1, 1), "f"))
        graph, params = nnx.split(nnx.Sequential(layers, nnx.Dropout(rate)))
        return described(loss_fn=lambda p, x, key: nnx.merge(graph, p)(x).sum(), params=params)

    assert differences(learner(0), learner(0.9)) == {"graph.layers.1.rate": (0, 0.9)}
