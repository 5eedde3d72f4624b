"""The path that a GPU takes, as far as a CPU and an accelerator written in Python can show it."""

import copy
import gc

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import treadle
import treadle.torch
from treadle.data.workers import Workers
from treadle.protocol import MicroBatch
from treadle.torch import _compat, devices, flops, transfers

from tests.support.compare import assert_same_weights
from tests.support.models import Recorder, classify, noisy, one_variable, squared_error


@pytest.mark.parametrize("check", ["waits", "calls", "late_writes", "resume", "uploads"])
def test_on_a_second_device(launch, check):
    launch("on_second_device.py", check).succeeds()


@pytest.mark.parametrize("as_function", [False, True])
def test_deterministic_kernels_are_on_during_the_work_only(as_function, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    seen = set()

    def look(batch):
        seen.add((torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark))

    def loss_fn(model, batch):
        look(batch)
        return squared_error(model, batch)

    if as_function:
        run = treadle.Run(look, treadle.Batches(np.ones(4), 2), deterministic=True, sinks=[])
    else:
        run, _ = one_variable(loss_fn, deterministic=True)
    run.train(2)
    assert seen == {(True, False)}
    assert torch.backends.cudnn.benchmark and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.filterwarnings("ignore:.*does not have a deterministic implementation")
@pytest.mark.parametrize("accelerator", [False, True])
def test_an_operation_with_no_deterministic_kernel_runs_on_a_cpu_or_if_the_script_allows(
    accelerator, monkeypatch
):
    def put(batch):
        return {"sum": torch.zeros(2).put_(torch.tensor([1]), torch.ones(1)).sum()}

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: accelerator)
    run = treadle.Run(put, treadle.Batches(np.ones(4), 2), exact=True, sinks=[])
    try:
        if accelerator:
            with pytest.raises(RuntimeError, match="deterministic"):
                run.train(1)
            torch.use_deterministic_algorithms(True, warn_only=True)
        assert run.train(1).metrics["train/sum"] == 1
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_resume_names_the_kernel_settings_that_differ(tmp_path, monkeypatch):
    one_variable(directory=tmp_path, deterministic=True)[0].fit(steps=1)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    one_variable(directory=tmp_path, sinks=[sink := Recorder()])
    for name in ("deterministic kernels", "TF32 in cuDNN", "cudnn.benchmark"):
        assert f"{name} was" in " ".join(sink.notes)


@pytest.mark.parametrize(
    "kind, count, world, expected",
    [
        ("cuda", 1, 4, "cuda:0"),
        ("cuda", 4, 4, "cuda:3"),
        ("mps", 1, 4, "cpu"),
        ("mps", 1, 1, "mps:0"),
    ],
)
def test_a_process_gets_a_device_that_it_can_use(monkeypatch, kind, count, world, expected):
    chosen = [0]
    monkeypatch.setattr(devices, "_BUILT_FOR", torch.device(kind))
    monkeypatch.setattr(devices, "processes", lambda *timeout: None)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: chosen[-1])
    monkeypatch.setenv("LOCAL_RANK", str(world - 1))
    monkeypatch.setenv("WORLD_SIZE", str(world))
    assert str(treadle.torch.setup()) == expected


def test_a_batch_for_mps_has_no_float64(monkeypatch):
    to = torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda self, where: self if str(where) == "mps" else to(self, where)
    )
    batch = MicroBatch((np.ones(2), np.arange(2)), 2, 0, 0)
    moved = transfers.to_device(batch, torch.device("mps"))
    assert [each.dtype for each in moved] == [torch.float32, torch.int64]


def test_a_snapshot_takes_ordinary_memory_where_none_can_be_pinned(monkeypatch):
    class Refusing:
        def cudaHostRegister(self, address, size, flags):
            return 2

    def cleared(*arguments, device):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.cuda, "cudart", Refusing)
    monkeypatch.setattr(torch, "ones", cleared)
    memory = transfers.host_memory(1 << 20, pinned=True)
    memory[:] = 1
    assert memory.sum() == 1 << 20


def test_a_worker_never_collects_the_garbage_of_its_parent():
    freed = []

    class Cycle:
        def __del__(self):
            freed.append(True)

    frozen, garbage = gc.get_freeze_count(), Cycle()
    garbage.itself = garbage
    held = [garbage]
    del garbage
    workers = Workers(1, lambda _: (held.clear(), gc.collect(), len(freed), gc.isenabled())[2:])
    try:
        assert workers.submit(0, 1).result() == (0, True)
    finally:
        workers.close()
    assert gc.isenabled() and gc.get_freeze_count() <= frozen


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(2, 4, 3, stride=2, padding=1)
        self.up = nn.ConvTranspose2d(4, 2, 2, stride=2)
        self.dense = nn.Linear(8, 8)

    def forward(self, x):
        x = self.dense(self.up(self.down(x)))
        return nn.functional.scaled_dot_product_attention(x, x, x).mean()


@pytest.fixture
def counts_at_once(monkeypatch):
    monkeypatch.setattr(flops, "_FIRST_SECONDS", 0)
    monkeypatch.setattr(flops, "_LEAST_STEPS", 2)
    # Another test's has finished long ago.
    monkeypatch.setattr(_compat, "has_made_profiler", lambda: False)


def operations(row):
    return row["time/flops_per_second"] / row["time/steps_per_second"]


@pytest.mark.parametrize("kernel", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_a_step_has_the_operations_that_pytorch_counts(counts_at_once, kernel):
    model, x = Mixed(), torch.randn(10, 2, 8, 8)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        copy.deepcopy(model)(x[:1]).backward()
    # The fused kernel's backward pass multiplies the queries and the keys again.
    each = counter.get_total_flops() + (kernel != SDPBackend.MATH) * 2 * (2 * 8 * 8 * 8)
    learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters()), Mixed.__call__)
    with sdpa_kernel(kernel):
        rows = treadle.Run(learner, treadle.Batches(x, 4, micro_batch_size=2), sinks=[]).train(3)
    first, *later = rows.per_step
    assert "time/flops_per_second" not in first
    assert [*map(operations, later)] == pytest.approx([4 * each, 2 * each])


def test_counting_changes_no_bit_and_yields_to_the_scripts_count(counts_at_once, monkeypatch):
    def given(model, batch):
        treadle.log("flops_per_second", treadle.Rate(1000))
        return classify(model, batch)

    run, counted = noisy(loss_fn=given)
    assert operations(run.train(3).per_step[-1]) == pytest.approx(1000)
    monkeypatch.undo()
    run, plain = noisy()
    assert "time/flops_per_second" not in run.train(3).metrics
    assert_same_weights(counted, plain)
