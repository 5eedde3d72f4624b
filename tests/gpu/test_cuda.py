"""What only a CUDA device can show. `make gpu-check` runs these."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import treadle
import treadle.torch
from treadle.torch import adapter, flops

from tests.support.compare import assert_close_runs, assert_same_run, assert_same_weights, step_rows
from tests.support.models import Augmented, Counter, classify, network, noisy, points

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device."),
]


def make(directory=None, *, data=None, micro=None, loss_fn=classify, **options):
    model = network().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
    batches = treadle.Batches(data or points(22), 6, micro_batch_size=micro, shuffle=False)
    return treadle.Run(learner, batches, directory=directory, deterministic=True, sinks=[]), model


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


def test_rows_are_read_while_the_device_is_at_work(monkeypatch):
    monkeypatch.setattr("treadle.engine.recorder._MOST_SECONDS", 0)
    busy, idle = torch.randn(16384, 16384, device="cuda"), []

    def loss_fn(model, batch):
        idle.append(torch.cuda.current_stream().query())
        busy @ busy
        return classify(model, batch)

    run, _ = make(data=points(600), loss_fn=loss_fn)
    run.train(3)
    run.train(40)
    assert sum(idle[3:]) < 10


def test_rows_have_the_peak_memory_and_the_operations(tmp_path, monkeypatch):
    monkeypatch.setattr(flops, "_FIRST_SECONDS", 0)
    monkeypatch.setattr(flops, "_LEAST_STEPS", 2)
    make(tmp_path)[0].train(3)
    row = step_rows(tmp_path)[-1]
    assert 0 < row["time/peak_device_bytes"] <= torch.cuda.max_memory_allocated()
    # Two products for the first layer, whose input needs no gradient, and three for the second.
    expected = 2 * 6 * (2 * 4 * 8 + 3 * 8 * 2)
    assert row["time/flops_per_second"] / row["time/steps_per_second"] == pytest.approx(expected)


def test_the_last_gpu_is_seeded_and_tracked_tensors_come_back_there(tmp_path):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    for name, stop in [("whole", 6), ("parts", 3), ("parts", 6)]:
        torch.cuda.manual_seed_all(stop)
        run, _ = noisy(tmp_path / name, model=network().to(last), deterministic=True)
        assert run.track("total", Counter(torch.zeros(2, device=last))).value.device == last
        run.fit(steps=stop, validate=None)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_batches_of_workers_arrive_as_those_of_none():
    models = [network().cuda() for _ in range(2)]
    for model, workers in zip(models, (0, 2), strict=True):
        data = treadle.Batches(Augmented(120), 6, micro_batch_size=2, workers=workers)
        noisy(model=model, train=data, deterministic=True)[0].train(30)
    assert_same_weights(*models)


def test_a_kernel_runs_after_memory_could_not_be_pinned(monkeypatch):
    runtime = torch.cuda.cudart()
    failing = SimpleNamespace(cudaHostRegister=lambda *_: runtime.cudaHostRegister(0, 1 << 20, 1))
    values = torch.ones(1 << 20, device="cuda")
    monkeypatch.setattr(torch.cuda, "cudart", lambda: failing)
    assert adapter.ADAPTER.to_raw(values, None).bytes.view(np.float32).all()
    assert (values + 1).sum().item() == 1 << 21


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


def test_cuda_graphs_are_replayed_on_request_and_give_the_plain_results(tmp_path, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    for name, compile in [("plain", False), ("graphs", {"mode": "reduce-overhead"})]:
        torch.compiler.reset()
        run, model = make(tmp_path / name, compile=compile)
        # Compiled code draws other random numbers. A bias before BatchNorm learns only rounding.
        model[3].p = 0.0
        model[0].bias.requires_grad_(False)
        run.fit(steps=16)
    assert replays
    assert_close_runs(tmp_path / "plain", tmp_path / "graphs", tolerance=1e-3)
