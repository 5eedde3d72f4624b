"""A job of several JAX processes on this machine, and the bare loop over their global mesh."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import treadle.jax


def on_processes(size, function, *arguments):
    """What `function(mesh, *arguments)` returns on each of `size` new processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environments = [shared | {"RANK": str(rank)} for rank in range(size)]
    with ProcessPoolExecutor(size, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(partial(_joined, function, arguments), environments))


def _joined(function, arguments, environment):
    os.environ.update(environment)
    treadle.jax.setup()
    return function(Mesh(np.array(jax.devices()), "data"), *arguments)


def bare_loop(params, optimizer, loss_fn, samples, batch_size, mesh=None):
    """A function that does so many more steps. On a `mesh`, each process loads its own rows."""
    state, random = optimizer.init(params), np.random.default_rng(0)
    shardings = None
    if mesh is not None:
        # Optax's count is made on one device, which would compile the step twice.
        whole = NamedSharding(mesh, PartitionSpec())
        state = jax.tree.map(lambda a: a if a.ndim else jax.device_put(np.asarray(a), whole), state)
        shardings = jax.tree.map(lambda array: array.sharding, (params, state))
        by_rows = NamedSharding(mesh, PartitionSpec("data"))

    @partial(jax.jit, donate_argnums=(0, 1), out_shardings=shardings)
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss_fn)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    def load(rows):
        if mesh is None:
            return samples[rows]
        own = np.split(rows, jax.process_count())[jax.process_index()]
        return jax.make_array_from_process_local_data(by_rows, samples[own])

    def train(steps):
        nonlocal params, state
        for rows in random.integers(len(samples), size=(steps, batch_size)):
            params, state = step(params, state, load(rows))
        jax.block_until_ready(params)

    return train
