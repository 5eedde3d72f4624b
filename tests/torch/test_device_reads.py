"""Reading a tensor's value waits for a GPU. The same reads are made on a CPU, and counted here."""

import math
import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import treadle
import treadle.torch

from tests.support.compare import assert_same_run, assert_same_weights, step_rows
from tests.support.models import network, points

READS = {"item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__", "__index__"}


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in READS:
            # An optimizer that is not fused keeps its step counts on the host.
            self.count += "torch/optim/" not in sys._getframe(1).f_code.co_filename
        return func(*args, **kwargs or {})


def by_samples(model, batch):
    x, y = batch
    logits = model(x)
    right = (logits.argmax(-1) == y).sum()
    treadle.log("logit", logits.mean())
    metrics = {"right": treadle.Sum(right), "odds": treadle.Mean(logits.max()).map(math.exp)}
    return treadle.Loss(nn.functional.cross_entropy(logits, y), metrics=metrics)


def by_tokens(model, batch):
    x, y = batch
    counted = x[:, 0] < 100
    losses = nn.functional.cross_entropy(model(x), y, reduction="none")
    return treadle.Loss((losses * counted).sum() / counted.sum(), counted.sum())


def make(loss_fn, *, kind=torch.optim.AdamW, fused=True, data=None, directory=None, **options):
    model = network()
    momentum = {"momentum": 0.9} if kind is torch.optim.SGD else {}
    optimizer = kind(model.parameters(), lr=0.01, fused=fused, **momentum)
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
    data = data or treadle.Batches(points(24), 6)
    return treadle.Run(learner, data, directory=directory, sinks=[]), model, optimizer


def reads_in_steps(run):
    """The reads made in each of nine steps after the first two, and those made between them."""
    learner, inside = run.learner, []
    plain = learner.step

    def counted(step):
        before = reads.count
        updates = plain(step)
        inside.append(reads.count - before)
        return updates

    run.train(2)
    learner.step = counted
    with Reads() as reads:
        run.train(9)
    return inside, reads.count - sum(inside)


@pytest.mark.parametrize("fused, expected", [(True, 0), (False, 1)])
@pytest.mark.parametrize(
    "loss_fn, micro, options",
    [
        (by_samples, None, {}),
        (by_samples, 2, {"clip_norm": 0.1, "ema": 0.9}),
        (by_tokens, None, {"clip_norm": 0.1, "precision": "bf16"}),
        (by_samples, None, {"precision": "fp16", "kind": torch.optim.SGD}),
    ],
)
def test_a_step_reads_nothing_if_fused_and_otherwise_once(loss_fn, micro, options, fused, expected):
    data = treadle.Batches(points(24), 6, micro_batch_size=micro)
    run, _, optimizer = make(loss_fn, fused=fused, data=data, **options)
    while not optimizer.state:  # Under fp16 the first steps overflow.
        run.train(1)
    assert reads_in_steps(run)[0] == [expected] * 9


def test_accumulating_reads_each_weight_that_is_on_the_device():
    data = treadle.Batches(points(24), 6, micro_batch_size=2)
    run, _, _ = make(by_tokens, data=data)
    assert reads_in_steps(run)[0] == [3] * 9


def test_the_metrics_of_many_steps_are_read_together(monkeypatch):
    monkeypatch.setattr("treadle.engine.recorder._MOST_SECONDS", math.inf)
    run, _, _ = make(by_samples)
    # One read for the floats, and one for the integers.
    assert reads_in_steps(run)[1] == 2


def spoiled(value, step):
    x, y = points(24)
    x[6 * (step - 1) : 6 * step, 0] = value
    return treadle.Batches((x, y), 6, shuffle=False)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("loss_fn, value", [(by_samples, math.nan), (by_tokens, 200.0)])
@pytest.mark.parametrize("bad", [1, 3])
def test_a_step_skipped_on_the_device_changes_nothing(tmp_path, kind, loss_fn, value, bad):
    options = {"kind": kind, "data": spoiled(value, bad), "ema": 0.5, "clip_norm": 1.0}
    run, _, _ = make(loss_fn, directory=tmp_path, **options)
    saved = []
    for steps in (bad - 1, 1):
        run.train(steps) if steps else None
        files = run.checkpoint().path.glob("*.safetensors")
        saved.append({file.name: file.read_bytes() for file in files})
    assert saved[0] == saved[1]
    reply = run.train(4 - bad)
    assert [row["train/skipped"] for row in step_rows(tmp_path)] == [n == bad for n in range(1, 5)]
    assert math.isfinite(reply.metrics["train/loss"] + run.epoch_metrics["train/grad_norm"])


def test_deciding_on_the_device_gives_the_weights_of_deciding_on_the_host():
    options = {"data": spoiled(math.nan, 3), "ema": 0.9, "clip_norm": 0.5}
    # Diagnostics make a step wait.
    runs = [make(by_samples, diagnostics=d, **options) for d in (None, treadle.Diagnostics())]
    for run, _, _ in runs:
        run.train(9)
    assert_same_weights(runs[0][1], runs[1][1])
    assert runs[0][0].evaluate(treadle.Batches(points(), 8)) == runs[1][0].evaluate(
        treadle.Batches(points(), 8)
    )


def test_a_fused_run_with_skips_resumes_to_the_same_bits(tmp_path):
    for name, stops in [("whole", [9]), ("parts", [1, 3, 4, 9])]:
        for stop in stops:
            data = spoiled(math.nan, 3)
            make(by_tokens, data=data, ema=0.9, directory=tmp_path / name)[0].fit(steps=stop)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_many_steps_skipped_on_the_device_are_an_error():
    x, y = points(6)
    run, _, _ = make(by_samples, data=treadle.Batches((x, y), 6))
    run.train(1)
    x.fill_(math.nan)
    with pytest.raises(treadle.StepError, match="in a row were skipped"):
        run.train(30)


def test_a_failure_that_is_not_to_be_skipped_names_its_step_when_fused():
    run, _, _ = make(by_samples, data=spoiled(math.nan, 3), skip=())
    with pytest.raises(treadle.StepError, match="Step 3 failed"):
        run.train(4)
