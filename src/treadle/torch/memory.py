"""What a PyTorch learner saves, and how it comes back."""

import functools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from treadle import trees
from treadle.frameworks import read_whole
from treadle.learner import State
from treadle.learner_checks import check_same_kind
from treadle.storage.encoding import check_storable
from treadle.torch import sharding
from treadle.torch.average import Average
from treadle.torch.diagnostics import Probe
from treadle.torch.model import Model, fingerprint
from treadle.torch.optimizers import Optimizers, summarized
from treadle.torch.precision import Precision
from treadle.torch.schedulers import Schedulers

_Settings = dict[str, Any]

# A notebook cell may wrap the same, now trained, objects in a new learner. If they are as the last
# learner left them, their starting settings still hold.
_seen: "weakref.WeakKeyDictionary[Any, tuple[_Settings, _Settings]]" = weakref.WeakKeyDictionary()


@dataclass
class Memory:
    model: Model
    optimizers: Optimizers
    schedulers: Schedulers
    precision: Precision
    average: Average
    probe: Probe

    def __post_init__(self) -> None:
        check_storable(self.model.weights(), "The model's state")
        check_storable(self.optimizers.state(), "The optimizer's state")
        check_storable(self.schedulers.state(), "The scheduler's state")
        now = self._settings_now()
        start, left = _seen.get(self.optimizers.all[0], (now, now))
        self.settings = start if left == now else now

    def note_how_it_is_left(self) -> None:
        _seen[self.optimizers.all[0]] = (self.settings, self._settings_now())

    def _settings_now(self) -> _Settings:
        parameters = self.model.parameters()
        condition = self._condition()
        return {
            "learner": "torch",
            **{f"shape of {name}": list(value.shape) for name, value in parameters.items()},
            "dtype": sorted({str(value.dtype) for value in parameters.values()}),
            **self.optimizers.settings(),
            **self.schedulers.settings(),
            "frozen parameters": summarized(condition["frozen"]),
            "modules in evaluation mode": summarized(condition["evaluating"]),
            "ema": self.average.decay,
        }

    def _condition(self) -> dict[str, Any]:
        return self.model.condition(self.optimizers.named())

    def weights(self) -> dict[str, Any]:
        """The model's, and the parameters that only an optimizer holds, as `#0`, `#1` and so on."""
        return self.model.weights() | self.optimizers.outside()

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        self.model.load({name: v for name, v in weights.items() if not name.startswith("#")})
        for name, parameter in self.optimizers.outside().items():
            if name in weights:
                parameter.detach().copy_(sharding.read_like(weights[name], parameter))

    def state(self) -> State:
        weights = {name: self.average.of(value) for name, value in self.weights().items()}
        frozen = {
            name: fingerprint(value)
            for name, value in weights.items()
            if type(value) is nn.Parameter and not value.requires_grad and _is_dense(value)
        }
        named = self.optimizers.named()
        rest = {
            "model": self.model.condition(named),
            "optimizers": self.optimizers.state(),
            "schedulers": self.schedulers.state(),
            "precision": self.precision.state(),
            "average": self.average.state(named),
            "diagnostics": self.probe.state(),
        }
        return State(weights, rest, frozen)

    def restore(self, state: State, settings: Mapping[str, Any]) -> None:
        changed = {k for k, v in self.settings.items() if k in settings and settings[k] != v}
        check_same_kind(settings, self.settings)
        layout = {"optimized parameters", "frozen parameters", "modules in evaluation mode"}
        replay = "optimized parameters" in changed or any(
            name.startswith(("learning rate", "scheduler", "max_lr", "min_lr", "swa_lr"))
            for name in changed
        )
        diagnostics = state.rest.get("diagnostics")
        state = State(state.weights, self._read({**state.rest, "diagnostics": None}))
        self.load_weights(state.weights)
        named = self.optimizers.named()
        self.model.load_condition(state.rest["model"], named, flags=changed.isdisjoint(layout))
        self.average.restore(state.rest["average"], named)
        self.optimizers.restore(state.rest["optimizers"], changed, fresh_rates=replay)
        if replay:
            self.schedulers.replay(state.rest["schedulers"], same_kinds="scheduler" not in changed)
        else:
            self.schedulers.restore(state.rest["schedulers"])
        self.precision.restore(state.rest["precision"])
        self.probe.restore(diagnostics)
        self.note_how_it_is_left()

    def _read(self, rest: Any) -> Any:
        """Read what is still unread: of a sharded parameter's state, only this process's part."""
        named = self.optimizers.named()
        by_name = [
            *rest["average"].values(),
            *(o["state"] for o in rest["optimizers"]["optimizers"]),
        ]
        for values in by_name if self.model.sharded else ():
            for name in values.keys() & named.keys():
                read = functools.partial(sharding.read_like, model=named[name])
                values[name] = trees.map_leaves(read, values[name])
        return read_whole(rest)


def _is_dense(value: torch.Tensor) -> bool:
    return value.layout == torch.strided and value.numel() > 0
