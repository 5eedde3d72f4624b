"""`encode=` on every process of a job, against one plain loop. Prints an exact run's bits."""

import hashlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import treadle
import treadle.torch

from tests.support.towers import (
    Towers,
    assert_same_state,
    contrastive,
    losses_of,
    plain_loop,
    run_of,
    valid_loss,
)


def sharded(model, mesh=None):
    for part in (model.left, model.right, model.head, model):
        fully_shard(part, mesh=mesh)
    return model


def split(model, mesh):
    """The left tower then gives a plain tensor, and the right one a DTensor."""
    plan = {"left.0": ColwiseParallel(), "left.2": RowwiseParallel()}
    whole = ColwiseParallel(output_layouts=Replicate(), use_local_output=False)
    return parallelize_module(model, mesh, plan | {"right": whole})


def on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    the_loss_may_call_a_layer(
        lambda m: sharded(split(m, mesh["tp"]), mesh["dp"]), 5, data_mesh=mesh["dp"]
    )
    backwards = DeviceMesh("cpu", [[3, 2], [1, 0]], mesh_dim_names=("dp", "tp"))
    equals_a_plain_loop(lambda model: model, 5, data_mesh=backwards["dp"])


def with_head(model, encoded):
    return contrastive(model, encoded | {"left": model.head(encoded["left"])})


def with_names(model, batch):
    first, encoded = batch[0][:, 0].double(), model(*batch)
    treadle.log("right", encoded["right"].mean())
    return encoded | {"first": first, "names": [f"{x:.3f}" for x in first.tolist()]}


def equals_a_plain_loop(wrap, micro, **options):
    model, expected = Towers(), Towers()
    run = run_of(wrap(model), micro, **options)
    assert losses_of(run) == pytest.approx(plain_loop(expected, 12), rel=1e-5)
    assert_same_state(model, expected)
    metrics = run.validate().metrics
    assert metrics["valid/loss"] == pytest.approx(valid_loss(expected), rel=1e-5)
    assert metrics["valid/samples"] == 12


def the_loss_may_call_a_layer(wrap, micro, **options):
    def loss_fn(model, encoded):
        assert encoded["names"] == [f"{x:.3f}" for x in encoded["first"].tolist()]
        return with_head(model, encoded)

    model, expected = Towers(), Towers()
    run_of(wrap(model), micro, loss_fn, with_names, **options).train(2)
    plain_loop(expected, 12, 2, with_head)
    assert_same_state(model, expected)


def a_failure_on_one_process_reaches_all():
    def full(model, batch):
        if len(batch[0]) == 2:
            raise MemoryError
        return model(*batch)

    assert (
        run_of(Towers(), 5, encode=full, skip=["out_of_memory"]).train(1).metrics["train/skipped"]
    )
    noise = iter(range(100))

    def drifting(model, batch):
        return model(batch[0] + (next(noise) if dist.get_rank() == 0 else 0), batch[1])

    with pytest.raises(treadle.UsageError, match="second time"):
        run_of(Towers(), 2, encode=drifting).train(1)


def exact_bits():
    def logging(model, batch):
        treadle.log("mean", batch[0].mean())
        return model(*batch)

    def loss_fn(model, encoded):
        return contrastive(model, encoded) * (torch.rand(()) + model.left[2].running_var.sum())

    found = []
    for micro, precision in (2, None), (5, "fp16"):
        model = Towers(nn.Dropout(0.5), nn.BatchNorm1d(6))
        run = run_of(model, micro, loss_fn, logging, exact=True, precision=precision)
        metrics = run.train(3).metrics | run.validate().metrics
        found += [v for k, v in sorted(metrics.items()) if not k.startswith("time/")]
        found += [value.tolist() for value in model.state_dict().values()]
    print(hashlib.sha256(repr(found).encode()).hexdigest())


if __name__ == "__main__":
    treadle.torch.setup()
    exact_bits()
    if dist.is_initialized():
        # On four processes: uneven shares, and idle processes.
        for wrap in nn.parallel.DistributedDataParallel, sharded:
            equals_a_plain_loop(wrap, 2)
            the_loss_may_call_a_layer(wrap, 7)
        on_a_mesh()
        a_failure_on_one_process_reaches_all()
        dist.barrier()
