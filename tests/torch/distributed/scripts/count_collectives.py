"""On four processes, prints how many collectives a step makes in each layout, FSDP's aside."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import treadle
import treadle.torch
from treadle.engine import recorder

X = torch.arange(12.0)[:, None]


def loss_fn(model, x):
    return treadle.Loss(model(x.to(model.weight.dtype)).real.mean(), weight=x.max().item() / 7)


def collectives_of_a_step(layout):
    model = nn.Linear(1, 1, bias=False, dtype=layout.pop("dtype", None))
    # Far more than parameters, as in a quantized model with an adapter.
    for number in range(100):
        model.register_buffer(f"constant_{number}", torch.ones(1))
    plain = copy.deepcopy(model)
    if layout.pop("fsdp", False):
        fully_shard(model)
    exact, size = layout.pop("exact", False), layout.pop("micro_batch_size", 3)
    learner = treadle.torch.Learner(
        model, torch.optim.SGD(model.parameters(), 0), loss_fn, **layout
    )
    data = treadle.Batches(X.repeat(9, 1), 12, micro_batch_size=size, shuffle=False)
    run = treadle.Run(learner, data, exact=exact, sinks=[])
    run.train(2)
    counts = []
    for steps in (1, 3):
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
            mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast,
        ):
            norm = run.train(steps).metrics["train/grad_norm"]
        counts.append(reduce.call_count + gather.call_count + broadcast.call_count)
    losses = [loss_fn(plain, x) for x in X.split(size)]
    (sum(each.value * each.weight for each in losses) / sum(e.weight for e in losses)).backward()
    assert abs(norm / plain.weight.grad.abs().item() - 1) < 0.02, norm
    return (counts[1] - counts[0]) / 2


treadle.torch.setup()
recorder._MOST_SECONDS_TOGETHER = float("inf")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
layouts = {
    "float32": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "complex64": {"dtype": torch.complex64},
    "exact": {"exact": True},
    "exact, with idle processes": {"exact": True, "micro_batch_size": 6},
    "FSDP2": {"fsdp": True},
    "data_mesh": {"data_mesh": mesh["dp"]},
}
print({name: collectives_of_a_step(layout) for name, layout in layouts.items()})
dist.barrier()
