"""PyTorch's modules, optimizers and generators in the inventory and the description."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle.core import trees
from treadle.core.bytecode import attribute_steps
from treadle.core.generators import RandomGenerator
from treadle.core.holders import (
    ABSENT,
    STATE_DICT,
    EmptyHolder,
    Holder,
    StateDictHolder,
    fill_in_place,
)
from treadle.core.inspector import HolderFinder, Inspector, LayerParts
from treadle.core.walk import FoundObject, attributes
from treadle.errors import UsageError
from treadle.torch import sharding
from treadle.torch.description import layer_settings
from treadle.torch.model import fingerprint, is_dense, is_writable
from treadle.torch.optimizers import load_state

_INTERNALS = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_FROZEN = "frozen parameters"
_MOST_GETTER_STEPS = 5
_MOST_ACTIVATION_BYTES = 1 << 12


class _Inspector(Inspector):
    def layer_parts(self, value: Any) -> LayerParts | None:
        if isinstance(value, Optimizer):
            return [], _Optimizer.own_attributes(value)
        if not isinstance(value, nn.Module):
            return None
        if isinstance(value, torch.jit.ScriptModule):
            return [], {}
        if (inner := _wrapped(value)) is not None:
            return [("", inner)], {}
        layers = [
            (f".{name}", child) for name, child in value._modules.items() if child is not None
        ]
        hooks = {name: [*getattr(value, name).values()] for name in _HOOKS if getattr(value, name)}
        return layers, _attributes(value) | hooks

    def layer_settings(self, value: Any) -> dict[str, Any] | None:
        scripted = isinstance(value, torch.jit.ScriptModule)
        if not isinstance(value, nn.Module) or scripted or _wrapped(value) is not None:
            return None
        return layer_settings(value)

    def holder_finder(self, own: Sequence[Any], tracked: Sequence[Any]) -> HolderFinder:
        given = [getattr(each, "scheduler", each) for v in own for each in _listed(v)]
        models = [each for each in given if isinstance(each, nn.Module)]
        saved = {id(m) for each in tracked if isinstance(each, nn.Module) for m in each.modules()}
        trained: set[int] = set()

        def find(found: FoundObject) -> Holder | None:
            value, role = found.value, found.root.rpartition(".")[2]
            handed = any(value is each for each in given)
            if isinstance(value, nn.Module):
                if role == "model" and any(value is each for each in models):
                    trained.update(map(id, value.modules()))
                if _wrapped(value) is not None:
                    return EmptyHolder(value)
                inside = id(value) in trained
                if isinstance(value, torch.jit.ScriptModule):
                    return EmptyHolder(value) if inside else StateDictHolder(value)
                return _Module(value, inside, saves_weights=not (inside or id(value) in saved))
            if isinstance(value, Optimizer) or (handed and hasattr(value, "param_groups")):
                return _Optimizer(value, found.owner, saves_weights=not handed)
            if role == "scheduler" and (handed or isinstance(value, LRScheduler)):
                return EmptyHolder(value)
            return None

        return find

    def as_generator(self, value: Any) -> RandomGenerator | None:
        if not isinstance(value, torch.Generator) or _is_global(value):
            return None
        return RandomGenerator(
            f"torch {value.device.type}",
            lambda: value.get_state().numpy().tobytes(),
            lambda state: value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
            value.manual_seed,
        )

    def new_generator(self, device: str) -> Any:
        return torch.Generator(device)

    def script_seed(self) -> int | None:
        # Unseeded, it is a random number of 64 bits.
        return seed if (seed := torch.initial_seed()) < 2**32 else None

    def fingerprint(self, array: Any) -> Hashable:
        if nn.parameter.is_lazy(array):
            return None
        part = sharding.local(array)
        if part.is_sparse:
            return self.fingerprint(part._indices()), self.fingerprint(part._values())
        shape = None if part.is_nested else tuple(part.shape)
        values = fingerprint(part.resolve_conj()) if shape is not None and is_dense(part) else None
        return str(part.dtype), shape, values

    def is_variable(self, array: Any) -> bool:
        return isinstance(array, nn.Parameter) or array.grad_fn is not None

    def is_parameter(self, array: Any) -> bool:
        return isinstance(array, nn.Parameter)

    def fill_in_place(self, array: Any, value: Any) -> bool:
        fits = torch.is_tensor(value) and (array.shape, array.dtype) == (value.shape, value.dtype)
        if (
            fits := fits
            and array.grad_fn is None
            and is_writable(array)
            and not array.is_inference()
        ):
            array.detach().copy_(value)
        return fits

    def device_of(self, array: Any, where: str) -> str:
        if sharding.is_sharded(array):
            raise UsageError(
                f"{where} is sharded and changes, and only the learner can save such state. Put a "
                "module inside the model, as in nn.ModuleDict({'student': ..., 'teacher': ...}), "
                "and let an optimizer's state_dict include that of the one inside it."
            )
        plain = type(array) in (torch.Tensor, nn.Parameter)
        if not plain or array.is_meta or array.is_quantized or array.is_nested:
            raise UsageError(f"{where} is a {type(array).__name__}, which cannot be stored.")
        return str(array.device.type)

    def placed(self, array: Any, device: str | None) -> Any:
        present = torch.accelerator.current_accelerator(check_available=True)
        return array.to(present) if present is not None and device != "cpu" else array


class _Module(Holder):
    """One module, without its children. The learner keeps the weights of those `inside` its own."""

    is_layer = True

    def __init__(self, module: nn.Module, inside: bool, *, saves_weights: bool) -> None:
        self._inside, self.saves_weights = inside, saves_weights
        super().__init__(module)
        self._parts = self._count_parts()

    def values(self) -> dict[str, Any]:
        module = self.target
        if not self._inside:
            weights = {**module._parameters, **module._buffers, "training": module.training}
            held = module._parameters.items()
            weights[_FROZEN] = [k for k, p in held if p is not None and not p.requires_grad]
            return _attributes(module) | weights
        loose = module._non_persistent_buffers_set
        return _attributes(module) | {k: v for k, v in module._buffers.items() if k in loose}

    def _weights(self) -> dict[str, Any]:
        module = self.target
        both = {**module._parameters, **module._buffers}.items()
        loose = module._non_persistent_buffers_set
        return {name: value for name, value in both if value is not None and name not in loose}

    def weights(self) -> dict[str, Any]:
        weights = self._weights().items() if self.saves_weights else ()
        plain = (torch.Tensor, nn.Parameter)
        return {name: v for name, v in weights if type(v) in plain and is_dense(v)}

    def weight_sample(self, name: str) -> Any:
        return self._weights()[name].detach().flatten()[:256]

    def is_saved(self, name: str) -> bool:
        return self.saves_weights or name not in self._weights()

    def is_trained(self, name: str) -> bool:
        # An embedding with `max_norm` scales its own rows, which is undone as a buffer's change is.
        return name in self.target._parameters and vars(self.target).get("max_norm") is None

    def is_buffer(self, name: str) -> bool:
        return name in ("training", _FROZEN) or name in self._weights()

    def rolls_back(self, name: str) -> bool:
        return True

    def gained_parts(self) -> bool:
        return self._count_parts() > self._parts

    def _count_parts(self) -> int:
        return sum(map(_parts_of, self.target.modules())) if _has_flags(self.target) else 0

    def pack(self, name: str, value: Any, where: str) -> dict[str, Any]:
        tensors = [leaf for leaf in trees.leaves(value) if isinstance(leaf, torch.Tensor)]
        if isinstance(value, nn.Parameter) and name not in self.target._parameters:
            raise UsageError(f"{where} only refers to parameters.")
        large = sum(t.numel() * t.element_size() for t in tensors) > _MOST_ACTIVATION_BYTES
        in_graph = any(each.grad_fn is not None for each in tensors)
        kind: type = type(self.target)
        if large and in_graph and name not in _read_first(kind):
            raise UsageError(f"{where} is an activation.")
        return super().pack(name, value, where) | {"buffer": name in self.target._buffers}

    def unpack(self, name: str, stored: Mapping[str, Any]) -> None:
        module = self.target
        if stored["buffer"] and name not in module._buffers:
            vars(module).pop(name, None)
            module.register_buffer(name, None, persistent=False)
        super().unpack(
            name, {**stored, "in_place": stored["in_place"] or name in module._parameters}
        )

    def put(self, name: str, value: Any, into: Any = None) -> None:
        module = self.target
        if name == _FROZEN:
            for key, parameter in module.named_parameters(recurse=False):
                parameter.requires_grad = key not in value
            return
        if name in module._parameters:
            if into is None or into.shape != value.shape:
                raise UsageError(
                    f"The stored {name} of a {type(module).__name__} outside the model has the "
                    f"shape {list(value.shape)}. Build it as it was, or use a new directory."
                )
            into.detach().copy_(value)
            return
        slots = module._buffers if name in module._buffers else vars(module)
        if value is ABSENT:
            slots.pop(name, None)
        else:
            slots[name] = into if fill_in_place(into, value) else value


class _Optimizer(Holder):
    """An optimizer's attributes, and its state unless that is the learner's to save."""

    def __init__(self, optimizer: Optimizer, outer: Any, *, saves_weights: bool) -> None:
        self.saves_weights = saves_weights
        wraps = saves_weights and hasattr(outer, "param_groups") and hasattr(outer, "state_dict")
        self._outer: Any = outer if wraps else None
        self._shares_state = wraps and getattr(outer, "state", None) is optimizer.state
        self._shares_list = wraps and outer.param_groups is optimizer.param_groups
        super().__init__(optimizer)

    @staticmethod
    def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
        stock = ("state", "param_groups", "defaults", "step", "_opt_called")
        found = attributes(optimizer).items()
        return {k: v for k, v in found if k not in stock and not k.startswith(_OPTIMIZER_INTERNALS)}

    def values(self) -> dict[str, Any]:
        own = self.own_attributes(self.target)
        if not self.saves_weights or self._shares_state or self._is_saved_by_outer():
            return own
        return own | {STATE_DICT: self.target.state_dict()}

    def _is_saved_by_outer(self) -> bool:
        moments = [x for x in trees.leaves([*self.target.state.values()]) if torch.is_tensor(x)]
        if self._outer is None or not moments:
            return False
        return {*map(id, moments)} <= {*map(id, trees.leaves(self._outer.state_dict()))}

    def is_trained(self, name: str) -> bool:
        return name == STATE_DICT

    def rolls_back(self, name: str) -> bool:
        return False  # A schedule-free optimizer's mode is the learner's to put back.

    def pack(self, name: str, value: Any, where: str) -> dict[str, Any]:
        packed = super().pack(name, value, where)
        # Loading puts each tensor beside its parameter.
        return packed | {"devices": []} if name == STATE_DICT else packed

    def put(self, name: str, value: Any, into: Any = None) -> None:
        optimizer = self.target
        if name != STATE_DICT:
            vars(optimizer)[name] = into if fill_in_place(into, value) else value
        else:
            self._load(value)

    def _load(self, state: dict[str, Any]) -> None:
        optimizer = self.target
        if self._shares_list:
            optimizer.param_groups = self._outer.param_groups
        if state.keys() != {"state", "param_groups"}:
            optimizer.load_state_dict(state)
            return
        held = [p for group in optimizer.param_groups for p in group["params"]]
        places = [index for group in state["param_groups"] for index in group["params"]]
        if len(held) != len(places):
            raise UsageError(
                f"A stored {type(optimizer).__name__} had {len(places)} parameters, and now has "
                f"{len(held)}. Build it as it was, or use a new directory."
            )
        by_place = dict(zip(places, held, strict=True))
        groups = [
            {**g, "params": [by_place[i] for i in g["params"]]} for g in state["param_groups"]
        ]
        outer = [] if self._outer is None else self._outer.param_groups
        # The learner has restored the groups that it shares, and the script's rate may have won.
        for index, own in enumerate(optimizer.param_groups[: len(groups)]):
            groups[index] = dict(own) if any(own is each for each in outer) else groups[index]
        moments = {by_place.get(key, key): item for key, item in state["state"].items()}
        load_state(optimizer, {"param_groups": groups, "state": moments})

    def relink(self) -> None:
        if self._shares_state:
            self.target.state = self._outer.state
        if self._shares_list:
            self.target.param_groups = self._outer.param_groups


_OPTIMIZER_INTERNALS = ("_optimizer_", "_warned", "_zero_grad", "_step_supports", "grad_scale")


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_global(generator: torch.Generator) -> bool:
    return any(generator is g for g in (torch.default_generator, *torch.cuda.default_generators))


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _INTERNALS}


def _has_flags(module: nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] != "torch"


def _parts_of(module: nn.Module) -> int:
    return 1 + sum(len(getattr(module, name, ())) for name in _HOOKS)


def _wrapped(module: nn.Module) -> nn.Module | None:
    wraps = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    names = ("module",) if wraps else _WRAPPED
    return next((module._modules[name] for name in names if name in module._modules), None)


@functools.lru_cache(maxsize=256)
def _read_first(kind: type) -> set[str]:
    """The attributes that some method reads before it sets them, as a carried hidden state is."""
    found = set()
    for steps in attribute_steps(kind):
        uses = [(name, use) for use, name in steps if use in ("LOAD_ATTR", "STORE_ATTR")]
        # A method that only reads it hands it to whoever wants to look at it.
        found |= {n for n, use in dict(reversed(uses)).items() if use == "LOAD_ATTR"} & {
            name for name, use in uses if use == "STORE_ATTR" or len(steps) > _MOST_GETTER_STEPS
        }
    return found


INSPECTOR = _Inspector()
