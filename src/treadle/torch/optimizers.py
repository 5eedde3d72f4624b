"""A learner's optimizers, with their state stored under their parameters' names."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from treadle import trees
from treadle.errors import UsageError
from treadle.torch.model import Model
from treadle.torch.sharding import is_sharded
from treadle.torch.stepping import Stepper

# These choose how an update is computed, not what it is, and so belong to the launch.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")

# Up to this many numbers, a copy of them all stays in the processor's cache.
_SMALL = 1 << 18


class Optimizers:
    def __init__(self, given: Any, model: Model) -> None:
        self.all: list[Optimizer] = list(given) if isinstance(given, list | tuple) else [given]
        if not self.all or not all(isinstance(each, Optimizer) for each in self.all):
            raise UsageError(
                "The optimizer must be a torch.optim.Optimizer, or a list of them. Write "
                "Learner(model, torch.optim.AdamW(model.parameters()), loss_fn)."
            )
        self._model = model
        self._held: list[int] = []
        self._parameters: list[nn.Parameter] = []
        self._steppers = [Stepper(optimizer) for optimizer in self.all]
        self.small = False
        """Whether the parameters are so few, on a CPU, that calls cost more than arithmetic."""
        held = self._all_held()
        if len(set(held)) < len(held):
            raise UsageError("A parameter is given twice. Give each optimizer its own parameters.")
        if set(held).isdisjoint(model.module.parameters()):
            raise UsageError(
                "The optimizer holds none of the model's parameters. Make it from "
                "model.parameters(), after the model is moved, copied or sharded."
            )

    def _all_held(self) -> list[nn.Parameter]:
        return [p for each in self.all for group in each.param_groups for p in group["params"]]

    def parameters(self) -> list[nn.Parameter]:
        """In the model's order, so that the gradient's norm has the bits of a plain loop's."""
        held = self._all_held()
        if (identities := list(map(id, held))) != self._held:
            members = set(held)
            self._parameters = [p for p in self.named().values() if p in members]
            self._held = identities
            self.small = _are_small(self._parameters)
        return self._parameters

    def named(self) -> dict[str, nn.Parameter]:
        """The model's parameters, and then those that only an optimizer holds."""
        return self._model.parameters() | self.outside()

    def outside(self) -> dict[str, nn.Parameter]:
        self._model.reshard()
        inside = set(self._model.module.parameters())
        return {f"#{i}": p for i, p in enumerate(p for p in self._all_held() if p not in inside)}

    def learning_rate(self) -> Any:
        return self.all[0].param_groups[0].get("lr")

    def are_plain(self) -> bool:
        """Ask this in every step, before the next two. Each optimizer keeps its own answer."""
        return False not in [*map(Stepper.is_plain, self._steppers)]

    def can_skip_on_device(self) -> bool:
        return all(map(Stepper.can_skip_on_device, self._steppers))

    def step(self, closure: Callable[[], Any], skip: torch.Tensor | None) -> None:
        for stepper in self._steppers:
            stepper.step(closure, skip, small=self.small)

    def _label(self, place: int, index: int, key: str) -> str:
        name = "learning rate (lr)" if key == "lr" else key
        optimizer = f" of optimizer {place}" if place else ""
        return f"{name} of group {index}{optimizer}" if index else f"{name}{optimizer}"

    def settings(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self.named().items()}
        groups = [group for each in self.all for group in each.param_groups]
        settings: dict[str, Any] = {
            "optimizer": [type(each).__name__ for each in self.all],
            "optimized parameters": [summarized(names[p] for p in g["params"]) for g in groups],
        }
        for place, optimizer in enumerate(self.all):
            for index, group in enumerate(optimizer.param_groups):
                # A scheduler has already moved `lr` to its first step.
                values = {**group, "lr": group.get("initial_lr", group.get("lr"))}
                for key in values.keys() - {
                    "params",
                    "param_names",
                    "initial_lr",
                    *_IMPLEMENTATION,
                }:
                    settings[self._label(place, index, key)] = as_setting(values[key])
        return dict(sorted(settings.items()))

    def state(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self.named().items()}
        return {"optimizers": [_state_of(optimizer, names) for optimizer in self.all]}

    def restore(self, state: Mapping[str, Any], changed: set[str], *, fresh_rates: bool) -> None:
        """Take up a state. Of the settings, those in `changed` keep their present values.

        With `fresh_rates`, all do, for a schedule that is about to be replayed.
        """
        named = self.named()
        for place, (optimizer, stored) in enumerate(
            zip(self.all, state["optimizers"], strict=True)
        ):
            own = [dict(group) for group in optimizer.param_groups]
            if "optimized parameters" in changed:
                groups = own
            else:
                groups = [_resolved(group, named) for group in stored["param_groups"]]
                for index, group in enumerate(groups):
                    mine = own[index] if index < len(own) else {}
                    wins = {k for k in mine if self._label(place, index, k) in changed}
                    _merge_group(group, mine, set(mine) if fresh_rates else wins, fresh_rates)
            moments = {named.get(name, name): value for name, value in stored["state"].items()}
            spare = [] if groups is own else _spare_group(moments, groups)
            _load(optimizer, {**stored, "param_groups": groups + spare, "state": moments})
            del optimizer.param_groups[len(groups) :]


def _are_small(parameters: list[nn.Parameter]) -> bool:
    kinds = {(p.dtype, p.is_cpu and type(p) in (torch.Tensor, nn.Parameter)) for p in parameters}
    alike = kinds in ({(torch.float32, True)}, {(torch.float64, True)})
    return alike and sum(p.numel() for p in parameters) <= _SMALL


def _state_of(optimizer: Optimizer, names: Mapping[nn.Parameter, str]) -> dict[str, Any]:
    groups = optimizer.param_groups
    count, padded = len(groups), groups + _spare_group(optimizer.state, groups)
    groups += padded[count:]
    try:
        state = dict(optimizer.state_dict())
    finally:
        del groups[count:]
    keys = {
        index: names.get(parameter)
        for packed, group in zip(state["param_groups"], padded, strict=True)
        for index, parameter in zip(packed["params"], group["params"], strict=True)
    }
    state["state"] = {keys.get(index, index): v for index, v in state["state"].items()}
    # A parameter that has left the model too has no name.
    state["state"].pop(None, None)
    state["param_groups"] = [
        {**group, "params": [keys[index] for index in group["params"]]}
        for group in state["param_groups"][:count]
    ]
    return state


def _spare_group(state: Mapping[Any, Any], groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """None or one, for parameters that a handler has taken out of theirs and may put back.

    PyTorch neither saves nor loads the state of a parameter that is in no group.
    """
    held = {p for group in groups for p in group["params"]}
    idle = [key for key in state if isinstance(key, torch.Tensor) and key not in held]
    names = {"param_names": [""] * len(idle)} if "param_names" in groups[0] else {}
    return [{**groups[0], "params": idle, **names}] if idle else []


def _resolved(group: Mapping[str, Any], named: Mapping[str, nn.Parameter]) -> dict[str, Any]:
    if unknown := [name for name in group["params"] if name not in named]:
        raise UsageError(
            f"The stored optimizer holds parameters that the model lacks: {unknown}. Create "
            "and tie every parameter before the Run, and let handlers only unfreeze and add them."
        )
    return {**group, "params": [named[name] for name in group["params"]]}


def _merge_group(group: dict[str, Any], own: dict[str, Any], wins: set[str], fresh: bool) -> None:
    if fresh and "initial_lr" in group:
        group["lr"] = group.pop("initial_lr")
    for key, value in own.items():
        if key != "params" and (key in wins or key in _IMPLEMENTATION or key not in group):
            group[key] = value
        elif isinstance(value, torch.Tensor) and isinstance(group[key], torch.Tensor):
            group[key] = group[key].to(value.device)


def _load(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load a state whose groups and moments are keyed by the parameters themselves."""
    groups, moments = state["param_groups"], state["state"]
    del optimizer.param_groups[len(groups) :]
    for own, group in zip(optimizer.param_groups, groups, strict=False):
        own["params"][:] = group["params"]
    for group in groups[len(optimizer.param_groups) :]:
        names = group.get("param_names")
        params = list(zip(names, group["params"], strict=True)) if names else list(group["params"])
        optimizer.add_param_group({"params": params, "lr": group.get("lr")})
    indices = {p: i for i, p in enumerate(p for group in groups for p in group["params"])}
    kept = {key: value for key, value in moments.items() if key in indices or isinstance(key, str)}
    optimizer.load_state_dict(
        {
            **state,
            "param_groups": [{**g, "params": [indices[p] for p in g["params"]]} for g in groups],
            "state": {indices.get(key, key): value for key, value in kept.items()},
        }
    )
    for parameter in indices.keys() & moments.keys():
        _undo_casts(optimizer.state[parameter], moments[parameter], parameter)


def _undo_casts(loaded: dict[Any, Any], stored: Mapping[Any, Any], parameter: torch.Tensor) -> None:
    """`load_state_dict` casts all state to the parameter's dtype, and mangles strings."""
    for key, value in stored.items():
        if isinstance(value, str):
            loaded[key] = value
        elif isinstance(value, torch.Tensor) and key != "step" and key in loaded:
            dense = value.layout == torch.strided and not is_sharded(value)
            if dense and value.shape == parameter.shape and not parameter.is_contiguous():
                loaded[key] = torch.empty_like(parameter, dtype=value.dtype).detach().copy_(value)
            elif loaded[key].dtype != value.dtype:
                loaded[key] = value.to(loaded[key].device)


def as_setting(value: Any) -> Any:
    """A copy that compares with `==`."""
    return trees.map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, value)


def summarized(names: Iterable[str]) -> str:
    """A short text that differs for different names."""
    listed = list(names)
    checksum = hashlib.sha256("\n".join(listed).encode()).hexdigest()[:8]
    return f"{len(listed)} from {listed[0]} ({checksum})" if listed else "none"
