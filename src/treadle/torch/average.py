"""An exponential moving average of the weights."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from treadle.torch.sharding import local


class Average:
    """A parameter's average starts at the value that it has before its first update."""

    def __init__(self, decay: float | None) -> None:
        self.decay = decay
        self._averages: dict[nn.Parameter, torch.Tensor] = {}

    def include(self, parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters if self.decay is not None else ():
            if parameter not in self._averages:
                # In 16 bits, a small step towards the weight would round to nothing.
                wide = torch.promote_types(parameter.dtype, torch.float32)
                self._averages[parameter] = parameter.detach().to(wide, copy=True)

    def update(self, skip: torch.Tensor | None) -> None:
        """Move towards the weights, unless `skip`, on the device, is 1."""
        if self.decay is None or not self._averages:
            return
        averages = [local(average) for average in self._averages.values()]
        current = [local(p.detach()).to(average.dtype) for p, average in self._averages.items()]
        if skip is None:
            torch._foreach_lerp_(averages, current, 1 - self.decay)
            return
        kinds = {(average.device, average.dtype) for average in averages}
        rates = {kind: (1 - skip).to(*kind) * (1 - self.decay) for kind in kinds}
        for average, weight in zip(averages, current, strict=True):
            average.lerp_(weight, rates[average.device, average.dtype])

    def forget(self) -> None:
        self._averages = {}

    def of(self, value: Any) -> Any:
        """The average that stands for a value of the state dict, or the value if it has none."""
        average = self._averages.get(value) if isinstance(value, nn.Parameter) else None
        return value if average is None else average.to(value.dtype)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        own = {parameter: parameter.detach().clone() for parameter in self._averages}
        try:
            _assign(self._averages)
            yield
        finally:
            _assign(own)

    def state(self, parameters: Mapping[str, nn.Parameter]) -> dict[str, Any]:
        """The averages are saved as the model's weights, so this holds the weights that train."""
        averaged = {name: p for name, p in parameters.items() if p in self._averages}
        wide = {
            n: self._averages[p] for n, p in averaged.items() if self._averages[p].dtype != p.dtype
        }
        return {"training": averaged, "wide": wide}

    def restore(self, state: Mapping[str, Any], parameters: Mapping[str, nn.Parameter]) -> None:
        """The parameters must hold the saved weights, which are the averages."""
        self.forget()
        self.include([parameters[name] for name in state["training"]])
        for name, average in state["wide"].items() if self.decay is not None else ():
            self._averages[parameters[name]].copy_(average)
        _assign({parameters[name]: value for name, value in state["training"].items()})


def _assign(values: Mapping[nn.Parameter, torch.Tensor]) -> None:
    for parameter, value in values.items():
        parameter.detach().copy_(value)
