"""What only a CUDA device can show. `make gpu-check` runs these."""

import math

import numpy as np
import pytest
import torch

import treadle
import treadle.torch
from treadle.torch import adapter

from tests.support.compare import assert_close_runs, assert_same_run, assert_same_weights, step_rows
from tests.support.models import classify, network, points

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device."),
]


def make(directory=None, *, data=None, micro=None, loss_fn=classify, **options):
    model = network().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
    batches = treadle.Batches(data or points(22), 6, micro_batch_size=micro, shuffle=False)
    return treadle.Run(learner, batches, directory=directory, sinks=[]), model


@pytest.mark.parametrize("micro", [None, 2])
def test_a_fused_step_never_waits(micro):
    run, _ = make(micro=micro, clip_norm=1.0, ema=0.9, precision="bf16")
    run.train(1)
    learner, made = run.learner, []
    plain = learner.step

    def without_waiting(step):
        torch.cuda.set_sync_debug_mode("error")
        try:
            made.append(step.number)
            return plain(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    learner.step = without_waiting
    run.train(3)
    assert made == [2, 3, 4]


def test_batches_arrive_whole_while_the_device_is_behind():
    x, y = points(600)
    seen, busy = [], torch.randn(4096, 4096, device="cuda")

    def loss_fn(model, batch):
        busy @ busy
        seen.append(batch[0].clone())
        return classify(model, batch)

    make(data=(x, y), loss_fn=loss_fn)[0].train(100)
    assert torch.equal(torch.cat(seen).cpu(), x)


def test_a_snapshot_goes_to_pinned_memory_and_uses_it_again():
    values = torch.randn(1 << 20, device="cuda")
    first = adapter.ADAPTER.to_raw(values, None)
    assert torch.from_numpy(first.bytes).is_pinned()
    second = adapter.ADAPTER.to_raw(values + 1, first.bytes)
    assert second.bytes is first.bytes
    assert np.array_equal(second.bytes.view(np.float32), (values + 1).cpu().numpy())


def test_a_step_skipped_on_the_device_leaves_what_the_host_would(tmp_path):
    x, y = points(22)
    x[13] = math.nan
    unwatched, first = make(tmp_path, data=(x, y), ema=0.9)
    watched, second = make(data=(x, y), ema=0.9, diagnostics=treadle.Diagnostics())
    unwatched.train(4)
    watched.train(4)
    assert [row["train/skipped"] for row in step_rows(tmp_path)] == [0, 0, 1, 0]
    assert_same_weights(first, second)
    data = treadle.Batches(points(), 8)
    assert unwatched.evaluate(data) == watched.evaluate(data)


@pytest.mark.parametrize("how, micro", [(True, None), (True, 2), ("step", None)])
def test_a_compiled_run_resumes_to_the_same_bits(tmp_path, how, micro):
    for name, stops in [("whole", [12]), ("parts", [3, 12])]:
        for stop in stops:
            torch.compiler.reset()
            make(tmp_path / name, micro=micro, compile=how)[0].fit(steps=stop)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("how", [True, "step"])
def test_cuda_graphs_are_replayed_and_give_the_results_of_plain_calls(tmp_path, how, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    for name, compile in [("plain", False), ("graphs", how)]:
        torch.compiler.reset()
        run, model = make(tmp_path / name, compile=compile)
        # Compiled code draws other random numbers. A bias before BatchNorm learns only rounding.
        model[3].p = 0.0
        model[0].bias.requires_grad_(False)
        run.fit(steps=16)
    assert replays
    assert_close_runs(tmp_path / "plain", tmp_path / "graphs", tolerance=1e-3)
