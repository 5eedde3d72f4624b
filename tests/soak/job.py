"""The run that is killed: tiny, with dropout, BatchNorm, augmentation, a schedule and a best.

The runs in `tests/stored` were made with these learners too.
"""

import random

import numpy as np

import treadle

STEPS_PER_EPOCH = 5


class Augmented:
    """Draws from the global generators for every sample, and tells `loading` of it."""

    def __init__(self, count, seed, loading):
        self.x = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
        self.y = (self.x[:, :1] + self.x[:, 1:2] > 0).astype(np.float32)
        self.loading = loading

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.loading()
        noise = np.random.normal(size=4) + random.random()
        return self.x[index] + 0.1 * noise.astype(np.float32), self.y[index]


class Validations:
    """State of the script's own, which shows a validation that was repeated or skipped."""

    def __init__(self):
        self.steps = []

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def fit(framework, directory, *, exact, epochs, mark):
    """Start or resume the run. `mark` is told of the phase for which each sample is loaded."""
    learner = LEARNERS[framework]()
    train = Augmented(12 * STEPS_PER_EPOCH, 0, lambda: mark("step"))
    valid = Augmented(8, 1, lambda: mark("validation"))
    run = treadle.Run(
        learner,
        treadle.Batches(
            train, 12, micro_batch_size=3 if framework == "mesh" else 4 if exact else None
        ),
        treadle.Batches(valid, 8, micro_batch_size=4),
        directory=directory,
        exact=exact,
        keep=2,
        sinks=[],
    )
    validations = run.track("validations", Validations())
    run.on("validation")(lambda run: validations.steps.append(run.step))
    # The cadences and the epoch have no common factor, so they meet in every combination.
    run.fit(
        epochs=epochs,
        validate=treadle.every(steps=3),
        checkpoint=treadle.every(steps=2),
        best=treadle.minimize("valid/loss"),
    )


def on_pytorch(*, mesh=False):
    import torch
    from torch import nn

    import treadle.torch

    def loss_fn(model, batch):
        return nn.functional.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

    treadle.torch.setup()
    treadle.seed(0)
    hidden = [nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2)]
    model = nn.Sequential(*hidden, nn.Linear(6, 1))
    data_mesh = spread_over_four(model) if mesh else None
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    schedulers = [
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99),
        treadle.on_metric(
            torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0),
            "valid/loss",
        ),
    ]
    return treadle.torch.Learner(
        model, optimizer, loss_fn, scheduler=schedulers, clip_norm=1, data_mesh=data_mesh
    )


def spread_over_four(model):
    """Tensor parallelism and FSDP2, with a large frozen weight. Returns the data mesh."""
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model.insert(0, nn.Sequential(nn.Linear(4, 4096).requires_grad_(False), nn.Linear(4096, 4)))
    parallelize_module(model[0], mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    return mesh["dp"]


def on_jax():
    import jax
    import optax

    import treadle.jax

    def loss_fn(params, state, batch, key):
        hidden = batch[0] @ params["hidden"]
        mean, variance = hidden.mean(0), hidden.var(0)
        hidden = jax.numpy.tanh((hidden - mean) * jax.lax.rsqrt(variance + 1e-5))
        hidden *= jax.random.bernoulli(key, 0.8, hidden.shape)
        loss = optax.sigmoid_binary_cross_entropy(hidden @ params["out"], batch[1]).mean()
        return loss, 0.9 * state + 0.1 * jax.numpy.stack([mean, variance])

    def eval_fn(params, state, batch, key):
        hidden = (batch[0] @ params["hidden"] - state[0]) * jax.lax.rsqrt(state[1] + 1e-5)
        logits = 0.8 * jax.numpy.tanh(hidden) @ params["out"]
        return optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean()

    treadle.jax.setup()
    normal = np.random.default_rng(0).standard_normal
    params = {"hidden": normal((4, 6), np.float32), "out": normal((6, 1), np.float32)}
    optimizer = optax.adam(optax.exponential_decay(0.02, 1, 0.99))
    state = np.ones((2, 6), np.float32)
    return treadle.jax.Learner(params, optimizer, loss_fn, eval_fn=eval_fn, state=state)


def on_keras():
    import keras
    from keras import layers

    import treadle.keras

    treadle.keras.setup()
    treadle.seed(0)
    hidden = [layers.Dense(6, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.2)]
    model = keras.Sequential([*hidden, layers.Dense(1, "sigmoid", use_bias=False)])
    schedule = keras.optimizers.schedules.ExponentialDecay(0.02, 1, 0.99)
    model.compile(keras.optimizers.Adam(schedule), "binary_crossentropy")
    return treadle.keras.Learner(model)


LEARNERS = {
    "torch": on_pytorch,
    "jax": on_jax,
    "keras": on_keras,
    "mesh": lambda: on_pytorch(mesh=True),
}
