"""The closure that an optimizer calls for the loss and its gradient at weights of its choice."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from treadle.core.distributed import Group
from treadle.core.seeds import generators_kept
from treadle.metrics.aggregation import aggregate
from treadle.torch.model import assign
from treadle.torch.passes import Passed
from treadle.torch.sharding import local


class Skipped(Exception):
    """Raised through the optimizer, when a further gradient calls for skipping the step."""


class Closure:
    """Some optimizers want a gradient in place before `step`, and others ask for it first.

    So the step's passes, `first`, have been made, and they answer a first call at the same weights.
    Any other call makes them `again`.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        first: Passed,
        again: Callable[[], Passed],
        group: Group,
    ) -> None:
        self._first: Passed | None = first
        self._again, self._group = again, group
        self._weights = {p: p.detach().clone() for p in parameters if p.requires_grad}
        self._gradients = {p: None if p.grad is None else p.grad.clone() for p in self._weights}

    def __call__(self) -> torch.Tensor:
        passed, self._first = self._first, None
        gradients, self._gradients = self._gradients, {}
        if passed is not None and self._has_not_moved():
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
        else:
            gradients.clear()
            # The optimizer's own draws must not depend on which micro-batch came last.
            with generators_kept(), aggregate(isolated=True):
                passed = self._again()
        mine = [loss.item() * (weight / passed.weight) for loss, weight in passed.losses]
        total = sum(term for terms in self._group.gather(mine) for term in terms)
        like = next(iter(self._weights))
        dtype = torch.promote_types(like.dtype.to_real(), torch.float32)
        return torch.tensor(total, dtype=dtype, device=like.device)

    def _has_not_moved(self) -> bool:
        same = all(torch.equal(local(now), local(old)) for now, old in self._weights.items())
        return all(self._group.gather(same))

    def put_weights_back(self) -> None:
        assign(self._weights)
