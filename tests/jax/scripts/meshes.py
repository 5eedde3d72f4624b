"""FOLDER SCENARIO...: one of two processes with two devices each. It prints JSON."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import treadle
import treadle.jax

from tests.jax import problems

X, Y = problems.points(19)
OPTIMIZER = optax.sgd(0.1, momentum=0.9)
LAYOUTS = {
    "data": ({"data": 4}, P(), P()),
    "fully sharded": ({"data": 4}, P("data"), P("data")),
    "tensor": ({"model": 4}, P(None, "model"), P("model")),
    "both": ({"data": 2, "model": 2}, P("data", "model"), P("model")),
}


def mesh_of(axes, kind=AxisType.Auto):
    return jax.make_mesh((*axes.values(),), (*axes,), axis_types=(kind,) * len(axes))


def placed(layout):
    axes, first, second = LAYOUTS[layout]
    mesh, params = mesh_of(axes), problems.network()
    specs = {"hidden": {"w": first, "b": P()}, "out": second}
    return mesh, jax.tree.map(lambda s, a: jax.device_put(a, NamedSharding(mesh, s)), specs, params)


def whole(array):
    everywhere = NamedSharding(array.sharding.mesh, P())
    return np.asarray(jax.jit(lambda same: same, out_shardings=everywhere)(array))


def centred(params, mean, batch, key):
    """It uses a statistic of the whole batch, as BatchNorm does."""
    x, y = batch["x"], batch["y"]
    logits = problems.hidden(params, x - x.mean(0)) @ params["out"]
    metrics = {"y": treadle.Collect(y)}
    if "name" in batch:
        metrics["name"] = treadle.Collect(batch["name"])
    return treadle.Loss(problems.cross_entropy(logits, y), metrics=metrics), 0.5 * mean + x.mean(0)


def plain_loop(steps, size=8):
    """Steps of 8, 8 and 3 samples on one device, in micro-batches of `size`."""
    params, mean = problems.network(), np.zeros(4, np.float32)
    state = OPTIMIZER.init(params)

    @jax.jit
    def pass_over(params, mean, x, y):
        def loss(params):
            logits = problems.hidden(params, x - x.mean(0)) @ params["out"]
            return problems.cross_entropy(logits, y)

        return jax.grad(loss)(params), 0.5 * mean + x.mean(0)

    for step in range(steps):
        x, y = (each[step % 3 * 8 :][:8] for each in (X, Y))
        gradients = []
        for at in range(0, len(x), size):
            gradient, mean = pass_over(params, mean, x[at : at + size], y[at : at + size])
            gradients.append(jax.tree.map(np.asarray, gradient))
        total = jax.tree.map(lambda *each: sum(each) / len(each), *gradients)
        updates, state = OPTIMIZER.update(total, state)
        params = optax.apply_updates(params, updates)
    return jax.tree.leaves((params, mean))


def error_of(learner, expected):
    arrays = map(whole, jax.tree.leaves((learner.params, learner.state)))
    return max(float(abs(a - np.asarray(b)).max()) for a, b in zip(arrays, expected, strict=True))


def launch(layout, train=None, **options):
    mesh, params = placed(layout)
    learner = treadle.jax.Learner(params, OPTIMIZER, centred, state=np.zeros(4, "f"), mesh=mesh)
    data = treadle.Batches({"x": X, "y": Y}, 8, shuffle=False)
    return treadle.Run(learner, train or data, data, sinks=[], **options), learner


def layouts(folder):
    found, expected = {}, plain_loop(3)
    for layout in LAYOUTS:
        run, learner = launch(layout)
        metrics = run.train(3).metrics
        found[layout] = {
            "error": error_of(learner, expected),
            "part": learner.params["hidden"]["w"].addressable_data(0).shape,
            "samples": metrics["train/samples"],
            "labels": metrics["train/y"].tolist(),
        }
    return found


def resumed(folder):
    options = {"validate": treadle.every(steps=2), "best": treadle.minimize("valid/loss")}
    unbroken, first = launch("both", directory=folder / "unbroken")
    unbroken.fit(steps=4, **options)
    launch("both", directory=folder / "broken")[0].fit(steps=2, **options)
    run, second = launch("both", directory=folder / "broken")
    metrics = run.fit(steps=4, **options).metrics
    other, third = launch("fully sharded", directory=folder / "broken")
    return {
        "same": error_of(second, [*map(whole, jax.tree.leaves((first.params, first.state)))]),
        "on another mesh": [other.step, error_of(third, plain_loop(4))],
        "validated": [metrics["valid/samples"], run.validate().metrics["valid/y"].tolist()],
    }


def frozen(folder):
    """Where the parts of a frozen parameter are stored, after two saves and a resume."""
    mesh = mesh_of({"data": 4})
    base = jax.device_put(np.arange(1 << 15, dtype="f"), NamedSharding(mesh, P("data")))
    optimizer = optax.chain(optax.sgd(0.1), optax.freeze({"w": False, "base": True}))
    for steps, given in ((1, base), (2, base * 0)):
        params = {"w": jnp.zeros(()), "base": given}
        learner = treadle.jax.Learner(params, optimizer, lambda p, *_: p["w"], mesh=mesh)
        run = treadle.Run(learner, treadle.Batches(X, 8), directory=folder / "frozen", sinks=[])
        run.fit(steps=steps)
    files = (folder / "frozen").rglob("*.safetensors")
    large = [path.parent.name for path in files if path.stat().st_size > base.nbytes / 4]
    return [large, float(whole(learner.params["base"])[-1])]


class Counting:
    def __init__(self, named):
        self.named, self.read = named, []

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.read.append(index)
        return {"x": X[index], "y": Y[index]} | ({"name": f"n{index}"} if self.named else {})


class Together(Counting):
    """Its samples depend on the others in their batch, as when a tokenizer pads them."""

    def __getitems__(self, indices):
        return [{"x": X[index] * len(indices) / 8, "y": Y[index]} for index in indices]


def sources(folder):
    found, expected = {}, plain_loop(2)
    rows, named = Counting(named=False), Counting(named=True)
    items = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
    for name, data in {
        "rows": treadle.Batches(rows, 8, shuffle=False),
        "named": treadle.Batches(named, 8, shuffle=False),
        "together": treadle.Batches(Together(named=False), 8, shuffle=False),
        "workers": treadle.Batches(items, 8, shuffle=False, workers=1),
        "stream": treadle.Stream(items, batch_size=8),
    }.items():
        run, learner = launch("data", data)
        rows.read.clear()
        metrics = run.train(2).metrics
        found[name] = error_of(learner, expected)
        found |= {"read": rows.read[:]} if name == "rows" else {}
        found |= {"names": [*metrics["train/name"]]} if name == "named" else {}
    halves = treadle.Batches({"x": X, "y": Y}, 8, micro_batch_size=4, shuffle=False)
    run, learner = launch("fully sharded", halves)
    run.train(2)
    return found | {"accumulated": error_of(learner, plain_loop(2, size=4))}


def towards_ones(size, loss_fn=None, **options):
    """Each of `size` weights goes 0.2 / size of the way to 1 in a step."""

    def named(w, x, key):
        return (jax.sharding.reshard(w - x, P("data")) ** 2).mean()

    return treadle.jax.Learner(jnp.zeros(size), optax.sgd(0.1), loss_fn or named, **options)


def explicit(folder):
    """The mesh is set, as JAX's guides have it, and the loss names its axis."""
    found = []
    with jax.set_mesh(mesh_of({"data": 4}, AxisType.Explicit)):
        for exact in (False, True):
            data = treadle.Batches(np.ones((16, 2), "f"), 16, micro_batch_size=4)
            for steps in (1, 2):
                learner, path = towards_ones(2, ema=0.5), folder / f"explicit-{exact}"
                run = treadle.Run(learner, data, data, directory=path, exact=exact, sinks=[])
                run.fit(steps=steps)
            found.append(np.asarray(learner.params).tolist())
    return found


def specs(folder):
    parts = {}

    def loss_fn(w, batch, key):
        for name, array in batch.items():
            jax.debug.inspect_array_sharding(
                array, callback=lambda s, n=name, a=array: parts.update({n: s.shard_shape(a.shape)})
            )
        return ((w - batch["x"] * batch["y"].mean()) ** 2).mean()

    mesh = mesh_of({"fsdp": 2, "length": 2})
    first = towards_ones(2, loss_fn, mesh=mesh, batch_spec={"x": P("fsdp", "length"), "y": None})
    second = towards_ones(2, lambda w, batch, key: ((w - first.params) ** 2).mean())
    data = treadle.Batches({"x": np.ones((4, 2), "f"), "y": np.ones(4, "f")}, 4)
    treadle.Run(treadle.Alternate({"a": first, "b": second}), data, sinks=[]).train(1)
    try:
        treadle.Run(treadle.Alternate({"a": first, "b": lambda batch: None}), data)
    except treadle.UsageError as error:
        parts["refusal"] = str(error)
    return parts | {"peer": whole(second.params).tolist()}


if __name__ == "__main__":
    folder, *calls = sys.argv[1:]
    treadle.jax.setup()
    print(json.dumps({call: globals()[call](Path(folder)) for call in calls}))
