"""`encode=` on every process of a job, against one plain loop. Prints an exact run's bits."""

import hashlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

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


def sharded(model):
    for part in (model.left, model.right, model.head, model):
        fully_shard(part)
    return model


def with_head(model, encoded):
    return contrastive(model, encoded | {"left": model.head(encoded["left"])})


def with_names(model, batch):
    first = batch[0][:, 0].double()
    return model(*batch) | {"first": first, "names": [f"{x:.3f}" for x in first.tolist()]}


def equals_a_plain_loop(wrap, micro):
    model, expected = Towers(), Towers()
    run = run_of(wrap(model), micro)
    assert losses_of(run) == pytest.approx(plain_loop(expected, 12), rel=1e-5)
    assert_same_state(model, expected)
    metrics = run.validate().metrics
    assert metrics["valid/loss"] == pytest.approx(valid_loss(expected), rel=1e-5)
    assert metrics["valid/samples"] == 12


def the_loss_may_call_a_layer(wrap, micro):
    def loss_fn(model, encoded):
        assert encoded["names"] == [f"{x:.3f}" for x in encoded["first"].tolist()]
        return with_head(model, encoded)

    model, expected = Towers(), Towers()
    run_of(wrap(model), micro, loss_fn, with_names).train(2)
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
    for micro, precision in (2, None), (5, "bf16"), (6, "fp16"):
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
        # On three processes: uneven shares, and idle processes.
        for micro in 3, 7:
            for wrap in nn.parallel.DistributedDataParallel, sharded:
                equals_a_plain_loop(wrap, micro)
                the_loss_may_call_a_layer(wrap, micro)
        a_failure_on_one_process_reaches_all()
        dist.barrier()
