"""A learner's optimizers, with their state stored under their parameters' names."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from treadle.core import trees
from treadle.errors import UsageError
from treadle.torch.model import Model, assign
from treadle.torch.sharding import is_sharded, local

# These choose how an update is computed, not what it is, and so belong to the launch.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_NOT_SETTINGS = {"params", "param_names", "initial_lr", "train_mode", *_IMPLEMENTATION}
_INTERFACE = ("param_groups", "state", "step", "state_dict", "load_state_dict")

# Up to this many numbers, a copy of them all stays in the processor's cache.
_SMALL = 1 << 18


class Optimizers:
    def __init__(self, given: Any, model: Model, *, closure: bool) -> None:
        self.all: list[Optimizer] = list(given) if isinstance(given, list | tuple) else [given]
        for each in self.all or [given]:
            _check(each)
        self.with_closure = [each for each in self.all if _takes_closure(each, asked=closure)]
        self._with_modes: list[Any] = [
            each for each in self.all if hasattr(each, "train") and hasattr(each, "eval")
        ]
        self._model = model
        self._first_inside = set(model.module.parameters())
        self._held: list[int] = []
        self._parameters: list[nn.Parameter] = []
        self.examined: set[int] = set()
        """The parameters without a gradient that `check_none_replaced` has looked at."""
        self.small = False
        """Whether the parameters are so few, on a CPU, that calls cost more than arithmetic."""
        held = self._all_held()
        if len(set(held)) < len(held):
            raise UsageError("A parameter is given twice. Give each optimizer its own parameters.")
        if self._first_inside.isdisjoint(held):
            raise UsageError(
                "The optimizer holds none of the model's parameters. Make it from "
                "model.parameters(), after the model is moved, copied or sharded."
            )

    def _all_held(self) -> list[nn.Parameter]:
        return [p for each in self.all for p in _held_by(each)]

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

    def check_none_replaced(self, of_peers: Iterable[nn.Parameter], *, first_step: bool) -> None:
        """Refuse a layer that took the place of one which the optimizer still holds.

        A parameter that is only in the model may be left out on purpose, and one that is only in
        the optimizer may be a loss's own. It takes both, and the second without a gradient.
        """
        idle = [p for p in self._parameters if p.grad is None and p.requires_grad]
        if self.examined.issuperset(map(id, idle)):
            return
        self.examined.update(map(id, idle))
        self._model.reshard()
        inside, held = set(self._model.module.parameters()), {*self._parameters, *of_peers}
        gone = [p for p in idle if p not in inside]
        new = {p for p in inside - held if p.requires_grad}
        if not self._first_inside.isdisjoint(gone):
            new -= self._first_inside
        else:
            kinds = {p.ndim for p in gone if first_step and p.numel() > 1}
            new = new if any(p.ndim in kinds for p in new) else set()
        if new:
            names = [name for name, p in self._model.parameters().items() if p in new]
            raise UsageError(
                f"No optimizer holds {', '.join(names[:4])}{' and more' * (len(names) > 4)}, and "
                "one holds unused parameters that are not in the model. So a layer was replaced "
                "after the optimizer was made, and would never train. Make the optimizer last. "
                "To leave parameters untrained on purpose, call requires_grad_(False) on them."
            )

    def can_skip_on_device(self) -> bool:
        return not self.with_closure and all(map(_can_skip_on_device, self.all))

    def step(self, closure: Callable[[], Any] | None, skip: torch.Tensor | None) -> None:
        """`skip` is 0 or 1 on the device."""
        optimizer: Any
        for optimizer in self.all:
            if optimizer in self.with_closure:
                optimizer.step(closure)
            elif skip is None:
                _step_without_closure(optimizer)
            else:
                # This is how PyTorch's own GradScaler tells a fused optimizer.
                optimizer.found_inf = skip
                try:
                    optimizer.step()
                finally:
                    del optimizer.found_inf

    def train(self, mode: bool = True) -> None:
        """Set the mode of the optimizers that have one, as schedule-free ones do."""
        for optimizer in self._with_modes:
            optimizer.train() if mode else optimizer.eval()

    @contextmanager
    def evaluating(self) -> Iterator[tuple[list[nn.Parameter], bool]]:
        """Inside the block, the optimizers that have modes show their evaluation point.

        It gives the parameters that this may move, and whether they were there already. `train()`
        gets back only up to rounding, so the weights are then put back from a copy.
        """
        self._model.reshard()
        own = {
            p: p.detach().clone()
            for each in self._with_modes
            for p in _held_by(each)
            if p.requires_grad or each.state.get(p)
        }
        known, switched = [set(each.state) for each in self._with_modes], []
        try:
            for each in self._with_modes:
                flags = _flags(each)
                each.eval()
                same = (local(p).equal(local(own[p])) for p in _held_by(each) if p in own)
                if flags != _flags(each) or not all(same):
                    switched.append(each)
            yield list(own), len(switched) < len(self._with_modes)
        finally:
            self._model.reshard()
            for each in switched:
                each.train()
            assign(own)
            for each, keys in zip(self._with_modes, known, strict=True):
                # Looking up a parameter's state makes an empty one.
                for key in set(each.state) - keys:
                    if not each.state[key]:
                        del each.state[key]

    def _label(self, place: int, index: int, key: str) -> str:
        name = "learning rate (lr)" if key == "lr" else key
        optimizer = f" of optimizer {place}" if place else ""
        return f"{name} of group {index}{optimizer}" if index else f"{name}{optimizer}"

    def _changed_in(
        self, group: Iterable[str], place: int, index: int, changed: set[str]
    ) -> set[str]:
        return {key for key in group if self._label(place, index, key) in changed}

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
                for key in values.keys() - _NOT_SETTINGS:
                    settings[self._label(place, index, key)] = as_setting(values[key])
        return dict(sorted(settings.items()))

    def state(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self.named().items()}
        return {"optimizers": [_state_of(optimizer, names) for optimizer in self.all]}

    def restore(self, state: Mapping[str, Any], changed: set[str]) -> None:
        """Take up a state. Of the settings, those in `changed` keep their present values."""
        if "optimizer" in changed:
            return  # One optimizer's state means nothing to another.
        named = self.named()
        for place, (optimizer, stored) in enumerate(
            zip(self.all, state["optimizers"], strict=True)
        ):
            earlier = optimizer.param_groups
            own = [dict(group) for group in earlier]
            if "whole" in stored:
                optimizer.load_state_dict(stored["whole"])
                for index, (group, mine) in enumerate(
                    zip(optimizer.param_groups, own, strict=True)
                ):
                    _merge_group(group, mine, self._changed_in(mine, place, index, changed))
                _keep_groups(optimizer, earlier)
                continue
            if "optimized parameters" in changed:
                groups = own
            else:
                groups = [_resolved(group, named) for group in stored["param_groups"]]
                for index, group in enumerate(groups):
                    mine = own[index] if index < len(own) else {}
                    _merge_group(group, mine, self._changed_in(mine, place, index, changed))
            moments = {named.get(name, name): value for name, value in stored["state"].items()}
            spare = [] if groups is own else _spare_group(moments, groups)
            load_state(optimizer, {**stored, "param_groups": groups + spare, "state": moments})
            del optimizer.param_groups[len(groups) :], earlier[len(groups) :]
            _accept_again(optimizer, groups[len(own) :])


def _check(optimizer: Any) -> None:
    # Wrappers, such as schedulefree's, need not derive from Optimizer.
    if not all(hasattr(optimizer, name) for name in _INTERFACE):
        raise UsageError(
            "The optimizer must be a torch.optim.Optimizer, or a list of them. Write "
            "Learner(model, torch.optim.AdamW(model.parameters()), loss_fn)."
        )
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        raise UsageError(
            "ZeroRedundancyOptimizer is not supported: no process holds its whole state. Pass the "
            "optimizer that it wraps. To shard that one's state, call fully_shard(model) first."
        )


def _held_by(optimizer: Optimizer) -> list[nn.Parameter]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _flags(optimizer: Optimizer) -> list[bool]:
    holders = [vars(optimizer), *optimizer.param_groups]
    return [value for holder in holders for value in holder.values() if isinstance(value, bool)]


def _step_arguments(optimizer: Optimizer) -> list[inspect.Parameter]:
    # A scheduler's wrapper shows the signature of the unbound method.
    return [p for p in inspect.signature(optimizer.step).parameters.values() if p.name != "self"]


def _takes_closure(optimizer: Optimizer, *, asked: bool) -> bool:
    arguments = _step_arguments(optimizer)
    if asked and not arguments:
        raise UsageError(
            f"{type(optimizer).__name__}.step takes no closure. Leave out closure=True."
        )
    return asked or any(each.name == "closure" and each.default is each.empty for each in arguments)


def _step_without_closure(optimizer: Optimizer) -> None:
    try:
        optimizer.step()
    except Exception as error:
        text = f"{type(error).__name__} {error}".lower()
        if _step_arguments(optimizer) and any(
            sign in text for sign in ("closure", "'nonetype' object is not callable")
        ):
            raise UsageError(
                f"{type(optimizer).__name__}.step needs a closure. Write "
                "treadle.torch.Learner(..., closure=True)."
            ) from error
        raise


def _can_skip_on_device(optimizer: Optimizer) -> bool:
    """Fused kernels take a flag. A step that would create state must not be left to it."""
    stock = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
    if not (stock and all(group.get("fused") for group in optimizer.param_groups)):
        return False
    stateless = (
        p.grad is not None and not optimizer.state.get(p)
        for group in optimizer.param_groups
        if group.get("momentum") != 0
        for p in group["params"]
    )
    return not (_runs_other_code(optimizer) or any(stateless))


def _runs_other_code(optimizer: Optimizer) -> bool:
    """Hooks and wrappers would run in a step that the device skips. In doubt, there are some."""
    owners = {"_optimizer_step": optimizer, "_global_optimizer": sys.modules[Optimizer.__module__]}
    hooks = [
        getattr(owner, f"{prefix}_{when}_hooks", True)
        for prefix, owner in owners.items()
        for when in ("pre", "post")
    ]
    step: Any = optimizer.step
    while getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
        if (step := getattr(step, "__wrapped__", None)) is None:
            return any(hooks)
    return True


def _accept_again(optimizer: Any, restored: list[dict[str, Any]]) -> None:
    """Let the script add, once more, each of the groups that a checkpoint has brought back.

    Its code between two fits runs at every launch, and PyTorch refuses a parameter twice.
    """
    if not restored:
        return
    waiting, add = [set(map(id, group["params"])) for group in restored], optimizer.add_param_group

    def add_param_group(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        listed = [given] if isinstance(given, torch.Tensor) else list(given)
        members = {id(each[1] if isinstance(each, tuple) else each) for each in listed}
        if members in waiting and members <= set(map(id, _held_by(optimizer))):
            waiting.remove(members)
        else:
            param_group["params"] = given if isinstance(given, set) else listed
            add(param_group)

    optimizer.add_param_group = add_param_group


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
    if not {"state", "param_groups"} <= state.keys():
        # A wrapper may have a layout of its own, which only it can take apart.
        return {"state": {}, "whole": state}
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


def _merge_group(group: dict[str, Any], own: dict[str, Any], wins: set[str]) -> None:
    for key, value in own.items():
        if key != "params" and (key in wins or key in _IMPLEMENTATION or key not in group):
            group[key] = value
        elif isinstance(value, torch.Tensor) and isinstance(group[key], torch.Tensor):
            group[key] = group[key].to(value.device)


def load_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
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
    earlier = optimizer.param_groups
    optimizer.load_state_dict(
        {
            **state,
            "param_groups": [{**g, "params": [indices[p] for p in g["params"]]} for g in groups],
            "state": {indices.get(key, key): value for key, value in kept.items()},
        }
    )
    _keep_groups(optimizer, earlier)
    for parameter in indices.keys() & moments.keys():
        _undo_casts(optimizer.state[parameter], moments[parameter], parameter)


def _keep_groups(optimizer: Optimizer, earlier: list[dict[str, Any]]) -> None:
    """Loading makes new groups, and the script or an inner optimizer may hold the earlier ones."""
    for index, (own, loaded) in enumerate(zip(earlier, optimizer.param_groups, strict=True)):
        values = dict(loaded)
        own.clear()
        own.update(values)
        optimizer.param_groups[index] = own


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
