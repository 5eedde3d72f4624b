"""Classify scikit-learn's digits with a Flax linen network that has BatchNorm and dropout.

    pip install -e ".[examples]"
    python examples/flax_linen.py

Kill it at any time and run it again: it goes on from its last checkpoint.
"""

import argparse

import jax
import optax
from flax import linen as nn
from sklearn.datasets import load_digits

import treadle
import treadle.jax


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, *, training):
        x = nn.BatchNorm(use_running_average=not training, momentum=0.9)(nn.Dense(128)(x))
        x = nn.Dropout(0.2, deterministic=not training)(nn.relu(x))
        return nn.Dense(10)(x)


def scored(logits, labels):
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return treadle.Loss(loss, metrics={"accuracy": (logits.argmax(-1) == labels).mean()})


def make_learner():
    model = Network()
    state = model.init(jax.random.key(0), jax.numpy.zeros((1, 64)), training=False)
    params = state.pop("params")  # What is left is {"batch_stats": ...}.

    def loss_fn(params, state, batch, key):
        images, labels = batch
        logits, state = model.apply(
            {"params": params, **state},
            images,
            training=True,
            rngs={"dropout": key},
            mutable=["batch_stats"],
        )
        return scored(logits, labels), state

    def eval_fn(params, state, batch, key):
        images, labels = batch
        return scored(model.apply({"params": params, **state}, images, training=False), labels)

    return treadle.jax.Learner(params, optax.adamw(3e-3), loss_fn, eval_fn=eval_fn, state=state)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", default="runs/flax-linen")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    treadle.jax.setup()
    images, labels = load_digits(return_X_y=True)
    images = images.astype("float32") / 16
    run = treadle.Run(
        make_learner(),
        train=treadle.Batches((images[:1472], labels[:1472]), batch_size=64),
        valid=treadle.Batches((images[1472:], labels[1472:]), batch_size=325),
        directory=arguments.directory,
    )
    result = run.fit(epochs=arguments.epochs, best=treadle.maximize("valid/accuracy"))
    if run.is_main:
        print(f"Best accuracy {result.best.value:.3f}, in {result.best.path}")


if __name__ == "__main__":
    main()
