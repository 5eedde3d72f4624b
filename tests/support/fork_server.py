"""What the fork server imports, once, for all the processes that tests launch."""

import gc
from importlib.util import find_spec

import filelock  # noqa: F401

import treadle

if find_spec("torch"):
    import torch._dynamo
    import torch.distributed.fsdp
    import torch.distributed.tensor.parallel

    import treadle.torch

    if not hasattr(torch.cpu.Stream, "record_event"):
        # PyTorch 2.6's FSDP2 runs only on GPUs: it needs events, and an average that gloo lacks.
        from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

        torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: torch.cpu.Event()
        factors = collectives._get_gradient_divide_factors
        collectives._get_gradient_divide_factors = lambda *given: factors(*given[:2], torch.float16)
        # On a CPU, gathering a parameter again would count as changing it.
        copy = torch.split_with_sizes_copy
        torch.split_with_sizes_copy = lambda *x, dim, out: copy(*x, dim, out=[t.data for t in out])

# The core loads at the first use of a name. The back end is left to each child, because it must
# be imported by the process that trains.
assert treadle.Run

# A collection in a child would otherwise visit all of this, and copy every page that it touches.
gc.freeze()
