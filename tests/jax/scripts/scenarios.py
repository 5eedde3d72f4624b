"""SCENARIO FOLDER [ARGUMENT...]: one process of a job. It prints its findings as JSON."""

import json
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import treadle
import treadle.jax

from tests.jax import problems

RANK = int(os.environ.get("RANK", "0"))


def noisy(params, state, x, key):
    """Small, because every process compiles it, and yet with a state and a random number."""
    noise = jax.random.key_data(key)[0] / np.float32(2**32)
    return (jax.numpy.tanh((x - state) @ params + noise) ** 2).mean(), 0.5 * state + x[0]


def steady(params, state, x, key):
    """Its state does not depend on how the micro-batches are dealt."""
    return noisy(params, state, x, key)[0], state


def first_weights(seed=0):
    return problems.network(seed, width=6)["hidden"]["w"]


def launch(directory, params, **options):
    """Steps of five micro-batches, and a last one of one."""
    learner = treadle.jax.Learner(
        params,
        optax.sgd(0.1, momentum=0.9),
        noisy if options.get("exact") else steady,
        state=np.zeros(4, np.float32),
        diagnostics=treadle.Diagnostics(param_norm=False, update_norm=False),
    )
    data = treadle.Batches(problems.points(22)[0], 10, micro_batch_size=2)
    return treadle.Run(learner, data, directory=directory, sinks=[], **options), learner


def numbers(folder, steps):
    """An exact run and a rounded one, both from their newest checkpoints."""
    for name, exact in (("exact", True), ("rounded", False)):
        # Only the main process's initial weights count.
        run, _ = launch(folder / name, first_weights(seed=RANK), exact=exact)
        run.fit(steps=int(steps))


def handed_on(folder):
    """The state after a step of the micro-batches 1 to 6: a digit for each that it went through."""

    def loss_fn(params, state, batch, key):
        return params["w"], 10 * state + batch[0]

    data = treadle.Batches(np.arange(1, 7, dtype=np.int32), 6, micro_batch_size=1, shuffle=False)
    run, learner = problems.one_variable(loss_fn, learner={"state": 0}, train=data)
    run.train(1)
    return int(learner.state)


def large(folder):
    """Sums that are long enough for XLA to share among threads."""
    learner = treadle.jax.Learner(problems.network(width=256), optax.sgd(0.1), problems.plain_loss)
    data = treadle.Batches(problems.points(12288), 12288, micro_batch_size=4096)
    treadle.Run(learner, data, directory=folder / "large", exact=True, sinks=[]).fit(steps=2)


def rows_on_devices(folder):
    layouts = []

    def loss_fn(params, batch, key):
        jax.debug.inspect_array_sharding(
            batch[0], callback=lambda sharding: layouts.append(sharding.shard_shape(batch[0].shape))
        )
        return problems.plain_loss(params, batch, key)

    learner = treadle.jax.Learner(problems.network(), optax.sgd(0.1), loss_fn)
    treadle.Run(learner, treadle.Batches(problems.points(11), 8), sinks=[]).train(2)
    return [shape[0] for shape in layouts]


def reducers(folder):
    def loss_fn(params, batch, key):
        loss = (params["w"] * batch / (batch[0] - 8)).mean()
        metrics = {
            "labels": treadle.Collect(batch),
            "mean": treadle.Mean(batch).map(lambda mean: 2 * mean),
        }
        return treadle.Loss(loss, metrics=metrics)

    data = treadle.Batches(np.arange(10, dtype=np.float32), 6, micro_batch_size=2, shuffle=False)
    run, learner = problems.one_variable(loss_fn, train=data, valid=data)
    checked = run.validate().metrics
    first = run.train(1).metrics["train/skipped"], float(learner.params["w"])
    # The micro-batch that begins with 8 divides by zero, and is not the main process's.
    second = run.train(1).metrics["train/skipped"], float(learner.params["w"])
    return {
        "labels": checked["valid/labels"].tolist(),
        "mean": checked["valid/mean"],
        "steps": [first, second],
    }


def shard(array, *axes, kind=AxisType.Auto):
    mesh = jax.make_mesh((jax.device_count(),), ("model",), axis_types=(kind,))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))


def sharded(folder, steps):
    params = shard(first_weights(), None, "model")
    run, learner = launch(folder / "sharded", params, keep=None)
    begun = run.step
    run.fit(steps=int(steps))
    try:
        refusal = repr(launch(None, params, exact=True))
    except treadle.UsageError as error:
        refusal = str(error)
    part = learner.params.addressable_shards[0].data.shape
    return {"begun": begun, "part": part, "refusal": refusal}


def towards_ones(size, kind=AxisType.Auto, **options):
    """Each of `size` sharded weights goes 0.2 / size of the way to 1 in a step."""
    params = shard(np.zeros(size, np.float32), "model", kind=kind)
    learner = treadle.jax.Learner(params, optax.sgd(0.1), lambda w, x, key: ((w - x) ** 2).mean())
    data = treadle.Batches(np.ones((8, size), np.float32), 4)
    return treadle.Run(learner, data, data, sinks=[], **options), learner


def part_and_whole(array):
    whole = NamedSharding(array.sharding.mesh, PartitionSpec())
    values = np.asarray(jax.jit(lambda same: same, out_shardings=whole)(array))
    return array.addressable_shards[0].data.shape, values.tolist()


def explicit(folder):
    run, learner = towards_ones(2, AxisType.Explicit, directory=folder / "explicit")
    with jax.set_mesh(learner.params.sharding.mesh):
        run.fit(steps=2)
        run, learner = towards_ones(2, AxisType.Explicit, directory=folder / "explicit")
        run.fit(steps=3)
    return part_and_whole(learner.params)


def terminated(folder):
    run, learner = towards_ones(4, directory=folder / "run")
    begun = run.step
    if RANK == 1:
        run.on("step", once=3)(lambda run: os.kill(os.getpid(), signal.SIGTERM))
    run.fit(steps=20, validate=treadle.every(steps=10), best=treadle.minimize("valid/loss"))
    with run.best_weights():
        return begun, *part_and_whole(learner.params)


def failing(folder):
    """The main process is then waiting for the other's gradient."""

    def collate(items):
        if RANK == 1 and run.step == 2:
            raise RuntimeError("Only here.")
        return np.float32(items), np.float32(items)

    run, _ = problems.one_variable(train=treadle.Batches([1] * 64, 4, collate=collate))
    run.fit(steps=20)


if __name__ == "__main__":
    folder, *calls = sys.argv[1:]
    treadle.jax.setup()
    found = {}
    for call in calls:
        name, *arguments = call.split(":")
        found[call] = globals()[name](Path(folder), *arguments)
    print(json.dumps(found))
