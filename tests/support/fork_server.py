"""What the fork server imports, once, for all the processes that tests launch."""

import gc
from importlib.util import find_spec

import filelock  # noqa: F401

import treadle

if find_spec("torch"):
    import torch._dynamo
    import torch.distributed.fsdp
    import torch.distributed.tensor.parallel  # noqa: F401

    import treadle.torch

# The core loads at the first use of a name. The back end is left to each child, because it must
# be imported by the process that trains.
assert treadle.Run

# A collection in a child would otherwise visit all of this, and copy every page that it touches.
gc.freeze()
