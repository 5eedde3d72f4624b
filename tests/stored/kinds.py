"""The programs behind the stored runs of each kind of data, model and directory.

    PYTHONPATH=RELEASE/src:. python tests/stored/kinds.py

makes them with the release that is checked out at RELEASE. Those here are of format version 1.
Never make them anew: they stand for the runs that users already have.

Given a directory, it finishes the sharded run there instead.

Sample i adds 2**i to `train/mask`, so a history shows which samples each step had.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

import treadle
import treadle.torch

from tests.support import stores
from tests.support.processes import free_port

HERE = Path(__file__).parent
SAMPLES, EPOCHS = 20, 2
BEST = treadle.minimize("valid/loss")


class Calls:
    def __init__(self):
        self.made = []

    def state_dict(self):
        return {"made": self.made}

    def load_state_dict(self, state):
        self.made = state["made"]


class Evens:
    """A shard that keeps a state."""

    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < SAMPLES:
            self.next += 2
            yield self.next - 2

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Net(nn.Module):
    def __init__(self, frozen=False):
        super().__init__()
        self.out = nn.Linear(2, 1)
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        # The least that gets a file of its own.
        table = torch.full((128, 128), 0.5)
        self.table = nn.Parameter(table, requires_grad=False) if frozen else None

    def forward(self, ids):
        if self.training:
            self.seen += len(ids)
        x = torch.stack([ids / SAMPLES, ids % 2], 1)
        return self.out(x if self.table is None else x * self.table[0, :2]).squeeze(1)


def masked(ids):
    return {"mask": treadle.Sum((2.0**ids).sum())}


def loss_fn(model, ids):
    treadle.log("mask", masked(ids)["mask"])
    return ((model(ids) - ids / SAMPLES) ** 2).mean()


def rising(model, ids):
    """A validation loss that grows as the bias is trained down, so the first one stays the best."""
    return -model.out.bias.sum()


def learner(model, **options):
    nn.init.constant_(model.out.weight, 0.5)
    nn.init.constant_(model.out.bias, 3.0)
    optimizer = torch.optim.SGD(model.out.parameters(), 0.05, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return treadle.torch.Learner(model, optimizer, loss_fn, scheduler=scheduler, **options)


def batches(**options):
    return treadle.Batches(torch.arange(SAMPLES), 4, **options)


def stream(directory, first=False, **options):
    """Five checkpoints. The last was saved by the second of four handlers, in mid-buffer."""
    shards = Evens(), lambda epoch: iter(range(1, SAMPLES, 2))
    data = treadle.Stream(*shards, batch_size=2, shuffle_buffer=4)
    run = treadle.Run(masked, data, directory=directory, sinks=[], **options)
    calls = run.track("calls", Calls())

    def save(run):
        run.checkpoint()
        if first and run.step == 5:
            raise InterruptedError

    run.on("step")(lambda run: calls.made.append(["before", run.step]))
    run.on("step", before=6)(save)
    run.on("step")(lambda run: calls.made.append(["after", run.step]))
    run.on("step", every=2)(lambda run: calls.made.append(["even", run.step]))
    return run, calls


def tokens(directory, **options):
    lengths = [1 + index % 4 for index in range(SAMPLES)]
    data = treadle.TokenBatches(list(range(SAMPLES)), lengths, max_tokens=8, collate=torch.tensor)
    model = Net()
    averaging = learner(model, ema=0.5, clip_norm=2)
    return treadle.Run(averaging, data, directory=directory, sinks=[], **options), model


def loader(directory, **options):
    data = torch.utils.data.DataLoader(range(SAMPLES), batch_size=4, shuffle=True)
    model = Net()
    return treadle.Run(learner(model), data, directory=directory, sinks=[], **options), model


def frozen(directory, **options):
    model = Net(frozen=True)
    tuning = learner(model, eval_fn=rising)
    run = treadle.Run(tuning, batches(), batches(), directory=directory, sinks=[], **options)
    return run, model


def shards(directory, **options):
    model = Net()
    model.out = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    if "WORLD_SIZE" in os.environ:
        from torch.distributed.fsdp import fully_shard

        treadle.torch.setup()
        fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    sharded, data = treadle.torch.Learner(model, optimizer, loss_fn), batches(micro_batch_size=2)
    return treadle.Run(sharded, data, directory=directory, sinks=[], **options), model


def store(directory, **options):
    """Two learners that take turns, in an object store."""
    models = nn.ModuleDict({"a": Net(), "b": Net()})
    optimizer = torch.optim.SGD(models["b"].parameters(), 0.05)
    other = treadle.torch.Learner(
        models["b"], optimizer, lambda model, ids: model(ids).float().mean(), precision="bf16"
    )
    both = treadle.Alternate({"a": learner(models["a"], clip_norm=3), "b": other})
    return treadle.Run(both, batches(), directory=directory, sinks=[], **options), models


def folds(directory, first=False):
    """Returns the result, and the step at which each fold that ran began."""
    began = {}

    def train_fold(fold):
        run, _ = loader(fold.directory, seed=fold.seed)
        began[fold.index] = run.step
        if first and fold.index == 1:
            run.on("step", once=3)(lambda run: run.pause())
        run.fit(epochs=EPOCHS)
        return {"steps": run.step, "tested": fold.test}

    splits = [(np.arange(2), np.arange(2, 4)), (np.arange(2, 4), np.arange(2))]
    return treadle.cross_validate(train_fold, splits, directory=directory), began


def fit(run):
    """To the end. Only one of the runs has validation data."""
    if run.directory.name == "frozen":
        return run.fit(epochs=EPOCHS, validate=treadle.every(steps=2), best=BEST)
    return run.fit(epochs=EPOCHS)


def whole(model):
    named = model.state_dict().items()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in named}


def make_paused(program, directory):
    """A run that paused at step 3, and beside it the trained weights that its model then held."""
    run, model = program(directory)
    run.on("step", once=3)(lambda run: run.pause())
    fit(run)
    weights = {name: value for name, value in whole(model).items() if name != "table"}
    if run.is_main:
        save_file(weights, HERE / f"{program.__name__}.safetensors")


def make():
    for name in ("stream", "tokens", "loader", "frozen", "shards", "store", "folds"):
        shutil.rmtree(HERE / name, ignore_errors=True)
    with contextlib.suppress(InterruptedError):
        fit(stream(HERE / "stream", first=True, keep=None)[0])
    for program in (tokens, loader, frozen):
        make_paused(program, HERE / program.__name__)
    os.environ[stores.VARIABLE] = str(HERE / "store")
    make_paused(store, "strict://run")
    with contextlib.suppress(treadle.TreadleError):
        folds(HERE / "folds", first=True)
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *address, __file__], check=True)
    for lock in HERE.rglob(".lock"):
        lock.unlink()
    for lease in (HERE / "store/run/.lease").iterdir():
        # In place of this machine's mark.
        lease.write_text(json.dumps(json.loads(lease.read_text()) | {"process": f"{0:016}-1-0"}))


if __name__ == "__main__":
    if sys.argv[1:]:
        fit(shards(sys.argv[1])[0])
    elif "WORLD_SIZE" in os.environ:
        make_paused(shards, HERE / "shards")
    else:
        make()
