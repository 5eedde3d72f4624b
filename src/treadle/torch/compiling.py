"""Which form of the model a loss function gets."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from treadle import trees

# A full batch and an epoch's last. With validation's, that leaves half of PyTorch's eight
# compilations of a function for shapes that vary.
_FIXED_SHAPES = 2


class Compiled:
    """The model as `compile=` asks for it.

    Left to itself, PyTorch compiles for the first shape, and from the second on uses general
    kernels for all. A resumed run would then use other kernels than an unbroken one, and no CUDA
    graph would outlast the first epoch. So with True, the first shapes get kernels of their own.
    """

    def __init__(self, module: nn.Module, given: bool | Mapping[str, Any]) -> None:
        self.on = isinstance(given, Mapping) or bool(given)
        options = given if isinstance(given, Mapping) else {}
        self._general: Any = torch.compile(module, **options) if self.on else module
        self._module = module
        self._choosing = self.on and not isinstance(given, Mapping)
        self._fixed: dict[bool, Any] = {}
        self._shapes: dict[bool, list[Hashable]] = {False: [], True: []}
        self._graphs = next(module.parameters()).is_cuda

    def avoid_graphs(self) -> None:
        """A graph overwrites its last results, so gradients must not be kept over two passes."""
        self._graphs = False

    def for_batch(self, batch: Any) -> Any:
        if not self._choosing:
            return self._general
        training = torch.is_grad_enabled()
        known = self._shapes[training]
        shapes = tuple(getattr(leaf, "shape", None) for leaf in trees.leaves(batch))
        if shapes not in known:
            if len(known) == _FIXED_SHAPES:
                return self._general
            known.append(shapes)
        if graphs := self._graphs and training:
            torch.compiler.cudagraph_mark_step_begin()
        if graphs not in self._fixed:
            mode = "reduce-overhead" if graphs else None
            self._fixed[graphs] = torch.compile(self._module, dynamic=False, mode=mode)
        return self._fixed[graphs]
