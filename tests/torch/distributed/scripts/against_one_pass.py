"""Checks that every process of a job makes. Expected values come from one plain pass."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy

import treadle
import treadle.torch

X = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([-100, -100, 2, -100, 0, 1, -100, -100, 1, 2])


def run_of(model, loss_fn, data=(X, Y), micro=2, optimizer=None, exact=False):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.0)
    size = len(data[0])
    train = treadle.Batches(data, size, micro_batch_size=micro, shuffle=False)
    learner = treadle.torch.Learner(model, optimizer, loss_fn)
    return treadle.Run(learner, train, treadle.Batches(data, 3), exact=exact, sinks=[])


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def built(way, model, **options):
    return fully_shard(model, **options) if way == "sharded" else model


def stock_losses(way):
    for options in ({}, {"weight": torch.tensor([3.0, 1, 0.5])}, {"reduction": "sum"}):

        def loss_fn(model, batch, options=options):
            return cross_entropy(model(batch[0]), batch[1], **options)

        torch.manual_seed(0)
        expected = copy.deepcopy(model := nn.Linear(4, 3))
        (loss := loss_fn(expected, (X, Y))).backward()
        run = run_of(built(way, model), loss_fn, exact=way == "exact")
        assert run.train(1).metrics["train/loss"] == pytest.approx(loss.item())
        torch.testing.assert_close(whole(model.weight.grad), expected.weight.grad)
        assert run.validate().metrics["valid/loss"] == pytest.approx(loss.item())


def sums_in_16_bits(way):
    # In bf16, 256 + 1 is 256.
    x = torch.tensor([256.0] + [1.0] * 31).bfloat16()[:, None].expand(-1, 2)
    model = built(way, nn.Linear(2, 2, bias=False, dtype=torch.bfloat16))
    run_of(model, lambda model, b: model(b[0]).sum(), (x,), 1, exact=way == "exact").train(1)
    assert whole(model.weight.grad)[0, 0].item() == pytest.approx(287 / 32, rel=2**-7)


def buffers_of_the_first_process(way):
    expected = copy.deepcopy(model := nn.BatchNorm1d(4))
    for part in X[: 2 if way == "exact" else 6].split(2):
        expected(part)
    run_of(built(way, model), lambda m, b: m(b[0]).mean(), exact=way == "exact").train(1)
    assert model.running_mean.equal(expected.running_mean)


class Branches(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.never, self.late, self.flat = (nn.Parameter(torch.ones(2)) for _ in range(3))

    def forward(self, x):
        late = self.late.sum() if x[-1].equal(X[-1].to(x)) else 0
        return super().forward(x) + late + 0 * self.flat.sum()


def only_used_parameters_decay(way):
    model = built(way, Branches(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.SGD(model.parameters(), 1.0, weight_decay=0.5)
    run_of(model, lambda m, b: m(b[0]).mean(), optimizer=optimizer, exact=way == "exact").train(1)
    if way != "sharded":  # A GPU's kernels, and so the bits of a norm, go by the address.
        assert not any(p.grad.data_ptr() % 64 for p in model.parameters() if p.grad is not None)
    found = [whole(p)[0].item() for p in (model.never, model.late, model.flat)]
    assert found == pytest.approx([1, 0.5 - 0.2, 0.5], abs=1e-3 if way == "sharded" else None)


def refusals():
    def loss_fn(model, batch):
        model(batch[0]).mean().backward()
        return model(batch[0]).mean()

    with pytest.raises(treadle.UsageError, match="calls backward"):
        run_of(fully_shard(nn.Linear(4, 2)), loss_fn).train(1)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    for shard in (lambda m: fully_shard(m, mesh=mesh["dp"]), lambda m: fully_shard(m[1]), id):
        model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2))
        shard(parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()}))
        with pytest.raises(treadle.UsageError, match=r"spread 0\.weight .* data_mesh="):
            run_of(model, loss_fn).train(1)


if __name__ == "__main__":
    treadle.torch.setup()
    for check in stock_losses, sums_in_16_bits, buffers_of_the_first_process:
        check(sys.argv[1])
    only_used_parameters_decay(sys.argv[1])
    if sys.argv[1] == "sharded":
        refusals()
    dist.barrier()
