"""What `compile=` compiles, and for which shapes."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from treadle.core import trees
from treadle.errors import UsageError

# A full batch and an epoch's last. With validation's, that leaves half of PyTorch's eight
# compilations of a function for shapes that vary.
_FIXED_SHAPES = 2


class Compiled:
    """A model or a function, compiled apart for each of the first shapes that it meets.

    Left to itself, PyTorch compiles for the first shape, and from the second on uses general
    kernels for all. A resumed run would then use other kernels than an unbroken one, and no CUDA
    graph would outlast the first epoch.
    """

    def __init__(self, target: Any, device: torch.device, **arguments: Any) -> None:
        self.target = target
        self._arguments = arguments
        self._general = torch.compile(target, **arguments)
        self._fixed: dict[bool, Any] = {}
        self._shapes: dict[bool, list[Hashable]] = {False: [], True: []}
        self.graphs = device.type == "cuda"
        """A CUDA graph overwrites its last results, so no gradient may outlast the next pass."""

    def for_batch(self, batch: Any) -> Any:
        training = torch.is_grad_enabled()
        known = self._shapes[training]
        shapes = [getattr(leaf, "shape", None) for leaf in trees.leaves(batch, torch.Tensor)]
        if (key := tuple(shapes)) not in known:
            if len(known) == _FIXED_SHAPES:
                return self._general
            known.append(key)
        if graphs := self.graphs and training:
            torch.compiler.cudagraph_mark_step_begin()
        if graphs not in self._fixed:
            mode = "reduce-overhead" if graphs else None
            fixed = torch.compile(self.target, dynamic=False, mode=mode, **self._arguments)
            self._fixed[graphs] = fixed
        return self._fixed[graphs]


class Given:
    """A model that is the same for every batch."""

    graphs = False

    def __init__(self, model: Any) -> None:
        self.target = model

    def for_batch(self, batch: Any) -> Any:
        return self.target


def model_for(given: Any, module: nn.Module, device: torch.device) -> Compiled | Given:
    if isinstance(given, Mapping):
        return Given(torch.compile(module, **given))
    if given not in (None, False, True, "step"):
        raise UsageError(
            f"compile must be True, 'step' or a dict of arguments for torch.compile, not {given!r}."
        )
    return Compiled(module, device) if given else Given(module)
