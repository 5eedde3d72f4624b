"""What a PyTorch learner saves, and how it comes back."""

import functools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from treadle.core import trees
from treadle.core.frameworks import read_whole
from treadle.learners.checks import check_same_kind
from treadle.learners.protocol import State
from treadle.storage.checkpoint.encoding import check_storable
from treadle.torch import sharding
from treadle.torch.diagnostics import Probe
from treadle.torch.ema import Average
from treadle.torch.model import Model, fingerprint, is_dense
from treadle.torch.modes import Modes
from treadle.torch.optimizers import Optimizers, summarized
from treadle.torch.precision import Precision
from treadle.torch.schedulers import Schedulers, Start

_Settings = dict[str, Any]

# A notebook cell may wrap the same, now trained, objects in a new learner. If they are as the last
# learner left them, their starting settings still hold.
_seen: "weakref.WeakKeyDictionary[Any, tuple[_Settings, Start, _Settings]]"
_seen = weakref.WeakKeyDictionary()

# A change to one of these starts the schedule again, from the script's rates.
_BASE_RATES = ("learning rate", "max_lr", "min_lr", "swa_lr", "optimized parameters", "optimizer")
_LAYOUT = {"optimized parameters", "frozen parameters", "modules in evaluation mode", "keep_modes"}


@dataclass
class Memory:
    model: Model
    modes: Modes
    optimizers: Optimizers
    schedulers: Schedulers
    precision: Precision
    average: Average
    probe: Probe
    arguments: _Settings
    """The learner's own arguments that move a weight."""

    def __post_init__(self) -> None:
        check_storable(self.model.weights(), "The model's state")
        check_storable(self.optimizers.state(), "The optimizer's state")
        self.settings = self._settings_now()
        settings, start, left = _seen.get(self.optimizers.all[0], (None, None, None))
        if settings and start and left == self.settings | self.schedulers.arguments():
            self.settings, self.schedulers.start = settings, start
        self.settings = self.settings | self.arguments

    def note_how_it_is_left(self) -> None:
        left = self._settings_now() | self.schedulers.arguments()
        _seen[self.optimizers.all[0]] = (self.settings, self.schedulers.start, left)

    def _settings_now(self) -> _Settings:
        parameters = self.model.parameters()
        frozen = [name for name, p in self.optimizers.named().items() if not p.requires_grad]
        return {
            "learner": "torch",
            **{f"shape of {name}": list(value.shape) for name, value in parameters.items()},
            "dtype": sorted({str(value.dtype) for value in parameters.values()}),
            **self.optimizers.settings(),
            **self.schedulers.settings(),
            "frozen parameters": summarized(frozen),
            "modules in evaluation mode": summarized(self.modes.chosen_by_script()),
        }

    def weights(self) -> dict[str, Any]:
        """The model's, and the parameters that only an optimizer holds, as `#0`, `#1` and so on."""
        return self.model.weights() | self.optimizers.outside()

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        self.model.load({name: v for name, v in weights.items() if not name.startswith("#")})
        for name, parameter in self.optimizers.outside().items():
            if name in weights:
                parameter.detach().copy_(sharding.read_like(weights[name], parameter))

    def state(self) -> State:
        weights, average, resting = self.average.split(self.weights())
        frozen = {
            name: fingerprint(value)
            for name, value in weights.items()
            if type(value) is nn.Parameter and not value.requires_grad and is_dense(value)
        }
        rest = {
            "model": self.model.condition(self.optimizers.named()) | self.modes.state(),
            "optimizers": self.optimizers.state() | ({"evaluating": True} if resting else {}),
            "schedulers": self.schedulers.state(),
            "precision": self.precision.state(),
            "average": average,
            "diagnostics": self.probe.state(),
        }
        return State(weights, rest, frozen)

    def restore(self, state: State, settings: Mapping[str, Any]) -> None:
        changed = {k for k, v in self.settings.items() if k in settings and settings[k] != v}
        check_same_kind(settings, self.settings, ["learner"])
        diagnostics = state.rest.get("diagnostics")
        state = State(state.weights, self._read({**state.rest, "diagnostics": None}))
        # First, since it moves the weights, and a wrapper keeps its mode outside its state.
        self.optimizers.train(not state.rest["optimizers"].get("evaluating"))
        self.load_weights(state.weights)
        same_layout = changed.isdisjoint(_LAYOUT)
        self.model.load_condition(state.rest["model"], self.optimizers.named(), flags=same_layout)
        if same_layout:
            self.modes.restore(state.rest["model"])
        self.average.restore(state.rest["average"])
        self.optimizers.restore(state.rest["optimizers"], changed)
        new_base = any(name.startswith(_BASE_RATES) for name in changed)
        self.schedulers.restore(state.rest["schedulers"], settings, new_base=new_base)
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
