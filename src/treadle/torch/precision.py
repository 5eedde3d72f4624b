"""Mixed precision, and the loss scaling that fp16 needs."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from treadle.errors import UsageError
from treadle.torch.sharding import is_sharded

_DTYPES: dict[Any, torch.dtype | None] = {
    None: None, "fp32": None, torch.float32: None,
    "bf16": torch.bfloat16, torch.bfloat16: torch.bfloat16,
    "fp16": torch.float16, torch.float16: torch.float16,
}  # fmt: skip


class Precision:
    """The dtype for autocast, if any, and under fp16 the loss scale."""

    def __init__(self, given: Any, device: torch.device) -> None:
        if not isinstance(given, str | torch.dtype | None) or given not in _DTYPES:
            raise UsageError(f"precision must be 'bf16', 'fp16' or None, not {given!r}.")
        self.dtype = _DTYPES[given]
        self._scaler = torch.GradScaler(device.type) if self.dtype == torch.float16 else None
        self.scales = self._scaler is not None
        self.weight_per_sample = 1.0
        """Under fp16, about what a sample weighs, so that one loss scale suits every step."""

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self._scaler is None else self._scaler.scale(loss.float())

    def unscale(self, parameters: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        """Unscale the gradients, move the scale on, and return the one that was used."""
        assert self._scaler is not None
        # This also starts the scaler on a process that has had no loss, and does not wait.
        scale = self._scaler.scale(torch.ones((), device=device))
        # The scaler reads only `param_groups`, and cannot take sharded and whole ones together.
        kinds = [[p for p in parameters if is_sharded(p) == kind] for kind in (False, True)]
        holders: list[Any] = [SimpleNamespace(param_groups=[{"params": kind}]) for kind in kinds]
        for holder in holders:
            self._scaler.unscale_(holder)
        self._scaler.update()
        return scale

    def state(self) -> dict[str, Any] | None:
        if self._scaler is None:
            return None
        return {"scaler": self._scaler.state_dict(), "weight_per_sample": self.weight_per_sample}

    def restore(self, state: Mapping[str, Any] | None) -> None:
        if self._scaler is not None and state is not None:
            self._scaler.load_state_dict(state["scaler"])
            self.weight_per_sample = state["weight_per_sample"]
