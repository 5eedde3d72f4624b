"""Runs the check that is named, on an accelerator written in Python."""

import math
import sys
from pathlib import Path

import torch
from torch import nn

from tests.support import second_device as device

# isort: split
import treadle
import treadle.torch
from treadle.data.workers import Future
from treadle.engine import recorder

from tests.support.compare import assert_same_run, step_rows
from tests.support.models import Counter, Recorder, classify, network, points
from tests.support.processes import wait_until

FIRST, OTHER = torch.device("second", 0), torch.device("second", 1)


def make(data=None, *, model=None, loss_fn=classify, fused=False, learner=(), **options):
    model = network().to(FIRST) if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **dict(learner))
    data = treadle.Batches(points(120), 6) if data is None else data
    return treadle.Run(learner, data, **{"sinks": [], **options})


def waits_in(run, steps):
    device.waits.clear()
    run.train(steps)
    return device.waits.total()


def waits():
    """Ten more steps add this many waits, even if the rows are due after each."""
    recorder._MOST_SECONDS = 0
    for fused, micro, expected in [(True, None, 0), (True, 2, 0), (False, None, 10)]:
        data = treadle.Batches(points(120), 6, micro_batch_size=micro)
        sink = Recorder()
        run = make(data, fused=fused, learner={"ema": 0.9, "clip_norm": 1.0}, sinks=[sink])
        run.train(2)
        assert waits_in(run, 13) - waits_in(run, 3) == expected, device.waits
        assert all(row["time/peak_device_bytes"] > 0 for row in sink.rows)
        behind = []
        run.on("step")(lambda run: behind.append(run.step - len(sink.rows)))  # noqa: B023
        run.train(5)
        assert max(behind) <= 2, behind


def calls():
    """Beside the layers' own work, a step makes as many calls for 12 BatchNorms as for 2."""

    def extra(layers):
        model = nn.Sequential(nn.Linear(4, 2), *[nn.BatchNorm1d(2) for _ in range(layers)])
        run = make(model=model.to(FIRST), fused=True, learner={"ema": 0.9})
        run.train(2)
        device.calls.clear()
        run.train(1)
        kinds = ("clone", "copy_", "where", "lerp", "cat")
        return {op: n for op, n in device.calls.items() if any(kind in op for kind in kinds)}

    assert extra(12) == extra(2), (extra(12), extra(2))


def late_writes():
    """A skip undoes a write that no version counts, to buffers that had stayed as they were."""
    model = network().to(FIRST)
    model.register_buffer("counts", torch.ones(1 << 16, dtype=torch.int32).to(FIRST))
    model.register_buffer("queue", torch.zeros(1 << 16).to(FIRST))

    def loss_fn(model, batch):
        if run.step == 4:
            model.counts.data.zero_()
            model.queue.data.add_(1)
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        return loss * (math.nan if run.step == 4 else 1)

    run = make(model=model, loss_fn=loss_fn, fused=True)
    assert run.train(5).metrics["train/skipped"] == 1
    assert model.counts.cpu().all() and not model.queue.cpu().any()


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.other = nn.Linear(4, 4).to(FIRST), network().to(OTHER)

    def forward(self, x):
        return self.other(self.first(x).to(OTHER)).to(FIRST)


def resume():
    """Dropout is on the second of two devices, and tracked tensors are on both and on the host."""
    for name, stops in [("whole", [6]), ("parts", [3, 6])]:
        for stop in stops:
            torch.manual_seed(0)
            sink = Recorder()
            run = make(model=Split(), directory=name, sinks=[sink], deterministic=name == "whole")
            pool = run.track("pool", Counter([]))
            assert [str(x.device) for x in pool.value] == ["second:1", "cpu", "second:0"][
                : run.step
            ]
            pool.value = [torch.ones(2).to(where) for where in (OTHER, "cpu", FIRST)]
            before = torch.second.get_rng_state(1)
            run.fit(steps=stop)
            assert torch.equal(torch.second.get_rng_state(1), before)
            assert sum("deterministic=True" in note for note in sink.notes) == (name == "parts")
    assert_same_run(Path("whole"), Path("parts"))
    assert len(step_rows(Path("parts"))) == 6
    # Where the script now keeps a tensor counts for more than where it was.
    pool = make(model=Split(), directory="parts").track("pool", Counter([torch.zeros(2).to(FIRST)]))
    assert [str(x.device) for x in pool.value] == ["second:0", "cpu", "second:0"]


class Scaled:
    def __init__(self):
        self.factor = 1.0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.full((4,), self.factor * index), index % 2


def uploads():
    """Batches go ahead on another thread, and are those that loading in turn would give."""
    seen = []

    def loss_fn(model, batch):
        seen.append(batch[0][0, 0].item())
        return classify(model, batch)

    def rows():
        return torch.arange(12.0)[:, None].repeat(1, 4), torch.arange(12) % 2

    def start(data, fn=loss_fn, **options):
        seen.clear()
        return make(treadle.Batches(data, 2, shuffle=False, **options), loss_fn=fn)

    x, y = rows()
    run = start((x, y))
    device.uploads.clear()
    run.train(3)
    assert device.uploads.count(True) == 2, device.uploads  # Those of the first step.
    x[6:] *= 10
    run.train(3)
    assert seen == [0, 2, 4, 60, 80, 100]

    x, y = rows()
    run = start((x, y))
    run.on("step")(lambda run: x.numpy().__iadd__(100))
    run.train(3)
    assert seen == [0, 102, 204]

    x, y = rows()
    view = x[2:]
    start((x, y), lambda model, batch: (view.add_(100), loss_fn(model, batch))[1]).train(3)
    assert seen == [0, 102, 204]

    dataset = Scaled()
    # Waiting for a reply stands in for a worker that is ahead.
    is_ready = Future.is_ready

    def ready_soon(self):
        wait_until(lambda: is_ready(self))
        return True

    Future.is_ready = ready_soon
    run = start(dataset, workers=1)
    run.on("step", once=2)(lambda run: setattr(dataset, "factor", 10.0))
    run.on("step", once=4)(lambda run: run.pause())
    device.uploads.clear()
    run.fit(steps=6)
    run.fit(steps=6)
    assert seen == [0, 2, 40, 60, 80, 100]
    assert False in device.uploads

    for workers in (0, 1):
        seen.clear()
        stream = treadle.Stream([*zip(*rows(), strict=True)], batch_size=2, workers=workers)
        run = make(stream, loss_fn=loss_fn)
        device.uploads.clear()
        run.train(3)
        assert device.uploads.count(True) == (2 if workers else 6), device.uploads
        run.train(4)
        assert seen == [0, 2, 4, 6, 8, 10, 0]


globals()[sys.argv[1]]()
