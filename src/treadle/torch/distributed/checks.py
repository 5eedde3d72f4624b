"""What a model must be like to train on several processes, or exactly."""

from torch import nn

from treadle.errors import UsageError
from treadle.learners.protocol import Setup
from treadle.torch.model import Model
from treadle.torch.sharding import is_sharded, processes_sharing


def check_model(model: Model, setup: Setup) -> None:
    modules = list(model.module.modules())
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in modules):
        raise UsageError("FullyShardedDataParallel is not supported. Use FSDP2's fully_shard.")
    if setup.group.size > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in modules):
        raise UsageError(
            "SyncBatchNorm mixes the processes' micro-batches, and hangs when one has none. Use "
            "plain BatchNorm with a large enough micro_batch_size, or GroupNorm."
        )
    sharded = {name: p for name, p in model.parameters().items() if is_sharded(p)}
    if sharded and setup.exact:
        raise UsageError(
            "exact=True needs the whole model on every process: FSDP adds gradients in an order "
            "that depends on their number. Leave out exact=True, or fully_shard."
        )
    sharing = processes_sharing(model.module)
    for name, parameter in sharded.items():
        if sharing.get(id(parameter)) != setup.group.size:
            raise UsageError(
                f"{name} is spread over a mesh by something other than fully_shard over all "
                "processes. Tensor and pipeline parallelism are not supported, because every "
                "process gets micro-batches of its own. Use only fully_shard(model), with no "
                "mesh or with one of all processes."
            )
