"""Classify scikit-learn's digits with a Flax NNX network that has BatchNorm and dropout.

    pip install -e ".[examples]"
    python examples/flax_nnx.py

Kill it at any time and run it again: it goes on from its last checkpoint.
"""

import argparse

import optax
from flax import nnx
from sklearn.datasets import load_digits

import treadle
import treadle.jax


class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(64, 128, rngs=rngs)
        self.norm = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.out = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def loss_fn(model, batch, key):
    images, labels = batch
    logits = model(images)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return treadle.Loss(loss, metrics={"accuracy": (logits.argmax(-1) == labels).mean()})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", default="runs/flax-nnx")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    treadle.jax.setup()
    images, labels = load_digits(return_X_y=True)
    images = images.astype("float32") / 16
    run = treadle.Run(
        treadle.jax.Learner(Network(nnx.Rngs(0)), optax.adamw(3e-3), loss_fn),
        train=treadle.Batches((images[:1472], labels[:1472]), batch_size=64),
        valid=treadle.Batches((images[1472:], labels[1472:]), batch_size=325),
        directory=arguments.directory,
    )
    result = run.fit(epochs=arguments.epochs, best=treadle.maximize("valid/accuracy"))
    if run.is_main:
        print(f"Best accuracy {result.best.value:.3f}, in {result.best.path}")


if __name__ == "__main__":
    main()
