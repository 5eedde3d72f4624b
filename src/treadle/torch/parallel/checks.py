"""What a model must be like to train on several processes, or exactly."""

from torch import nn

from treadle.errors import UsageError
from treadle.learner import Setup
from treadle.torch.model import Model
from treadle.torch.sharding import is_sharded


def check_model(model: Model, setup: Setup) -> None:
    modules = list(model.module.modules())
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in modules):
        raise UsageError("FullyShardedDataParallel is not supported. Use FSDP2's fully_shard.")
    if setup.group.size > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in modules):
        raise UsageError(
            "SyncBatchNorm mixes the processes' micro-batches, and hangs when one has none. Use "
            "plain BatchNorm with a large enough micro_batch_size, or GroupNorm."
        )
    meshes = [p.device_mesh for p in model.module.parameters() if is_sharded(p)]  # type: ignore[attr-defined]
    if meshes and setup.exact:
        raise UsageError(
            "exact=True needs the whole model on every process: FSDP adds gradients in an order "
            "that depends on their number. Leave out exact=True, or fully_shard."
        )
    if meshes and not (model.sharded and all(m.size() == setup.group.size for m in meshes)):
        raise UsageError(
            "Only FSDP2's fully_shard over all processes is supported, not tensor or pipeline "
            "parallelism: every process gets micro-batches of its own."
        )
