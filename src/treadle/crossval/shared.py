"""Giving every fold the models and optimizers from outside `train_fold` as the first got them."""

import functools
import gc
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from treadle.core import bytecode, frameworks
from treadle.core.fingerprints import fingerprint
from treadle.core.generators import as_generator
from treadle.core.walk import CONTAINERS, SCALARS, attributes
from treadle.crossval import functions
from treadle.crossval.functions import UserCode
from treadle.errors import UsageError
from treadle.learners.protocol import Learner

# A dataset may be a million objects, so the search is bounded.
_MOST_ITEMS = 256
_MOST_OBJECTS = 200_000
_MOST_LEVELS = 10

_MOST_FROZEN_BYTES = 1 << 30
"""Beyond this, frozen weights are watched and not copied."""

_LEARNING = ("keras.", "flax.")
_PARTS = (*_LEARNING, "sklearn.", "torch.", "treadle.")
_DATA = ("torch.utils.data.", "datasets.", "treadle.data.", "keras.src.trainers.data_adapters.")
_METRICS = ("torchmetrics.", "keras.src.metrics.")
_CACHE = type(functools.cache(len))


class SharedState:
    """The state of all that `train_fold` can reach and that can learn, before any fold."""

    def __init__(self, train_fold: Any) -> None:
        self._train_fold, self._user_code = train_fold, UserCode(train_fold)
        self._undo: list[Callable[[], object]] = []
        self._kept: dict[int, Any] = {}
        self._spares: dict[int, Any] = {}
        self._large: list[tuple[str, Any]] = []
        self._frozen_bytes = 0
        for name, part in self._reachable(self._kept):
            self._keep(name, part)

    def _reachable(self, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
        for name, root in _search(self._train_fold, self._user_code):
            yield from ((name, part) for part in _parts(root, self._user_code, seen))

    @contextmanager
    def restored_after(self, fold: int, directory: object) -> Iterator[None]:
        """Put the state back on leaving, and refuse a change to weights that have no copy."""
        # What has appeared since the first fold began was left by one, as in a cache.
        left = [pair for pair in self._reachable(dict(self._kept)) if _is_trained(pair[1])]
        watched = [(name, weight, _fingerprint(weight)) for name, weight in (*self._large, *left)]
        try:
            yield
            for name, weight, before in watched:
                if _fingerprint(weight) != before:
                    raise UsageError(
                        f"Fold {fold} changed the weights of {name}, which other folds use "
                        "too, so one would be tested on samples that it has learnt. Train a copy "
                        "that is made inside train_fold, as with copy.deepcopy(model), and delete "
                        f"{directory}."
                    )
        finally:
            for undo in self._undo:
                undo()

    def _keep(self, name: str, part: Any) -> None:
        kind, later = type(part), self._undo.append
        if _is_tensor(part):
            self._keep_tensor(name, part)
        elif (framework := frameworks.owner(part)) is not None:
            # JAX's arrays never change, but a step may be given their memory.
            self._spares[id(part)] = framework.hold(part)
        elif issubclass(kind, np.ndarray):
            if kind is np.ndarray and part.flags.writeable:
                later(functools.partial(np.copyto, part, part.copy()))
        elif kind is np.random.RandomState:  # `as_generator` takes only those that it can seed.
            later(functools.partial(part.set_state, part.get_state(legacy=False)))
        elif (generator := as_generator(part)) is not None:
            later(functools.partial(generator.set, generator.get()))
        else:
            own = vars(part) if kind.__dictoffset__ else {}
            for held in (part, own):
                if issubclass(type(held), (dict, list, set, deque)):
                    later(functools.partial(self._refill, held, _items(held)))
            if slots := {key: each for key, each in attributes(part).items() if key not in own}:
                later(functools.partial(self._reset_slots, part, slots))
            # Sharding, parametrizing and a lazy module's first call all change the class.
            later(lambda: None if type(part) is kind else setattr(part, "__class__", kind))
            if _is_keras_variable(part) and not frameworks.is_array(part.value):
                later(functools.partial(part.assign, part.numpy()))

    def _keep_tensor(self, name: str, tensor: Any) -> None:
        kind, data, trained, gradient = type(tensor), tensor.data, tensor.requires_grad, tensor.grad
        dense = _is_dense(data)
        self._frozen_bytes += data.nbytes if dense and not trained else 0
        copied = dense and (trained or self._frozen_bytes <= _MOST_FROZEN_BYTES)
        values = data.to("cpu", copy=True) if copied else None
        gradient = None if gradient is None else gradient.clone()
        if dense and not copied:
            self._large.append((name, data))

        def undo() -> None:
            tensor.grad, tensor.__class__, tensor.data = None, kind, data
            # A tensor that nothing can change, such as an expanded one, cannot be written either.
            if values is not None and not data.cpu().equal(values):
                data.copy_(values)
            tensor.requires_grad = trained
            tensor.grad = None if gradient is None else gradient.clone()

        self._undo.append(undo)

    def _refill(self, container: Any, items: list[Any]) -> None:
        """With the base class's methods, since Keras's containers act on what they are given."""
        base: Any = next(b for b in (OrderedDict, *CONTAINERS) if issubclass(type(container), b))
        items = list(map(self._alive, items)) if self._spares else items
        base.clear(container)
        if issubclass(base, dict):
            for key, value in items:
                base.__setitem__(container, key, value)
        else:
            (base.update if base is set else base.extend)(container, items)

    def _reset_slots(self, part: Any, slots: dict[str, Any]) -> None:
        for name, value in slots.items():
            object.__setattr__(part, name, self._alive(value))

    def _alive(self, value: Any) -> Any:
        """`value` with a new copy of each JAX array in it whose memory was given away."""
        if id(value) in self._spares:
            deleted = hasattr(value, "is_deleted") and value.is_deleted()
            return self._spares[id(value)].copy() if deleted else value
        if not issubclass(kind := type(value), tuple):
            return value
        items = list(map(self._alive, value))
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return tuple.__new__(kind, items)


def _search(train_fold: Any, user_code: UserCode) -> Iterator[tuple[str, Any]]:
    """Each thing that can learn, with a name for it, breadth first."""
    waiting: deque[tuple[str, Any, int]] = deque([("train_fold", train_fold, 0)])
    seen: dict[int, Any] = {}
    left = _MOST_OBJECTS
    while waiting:
        name, value, level = waiting.popleft()
        if id(value) in seen or issubclass(type(value), SCALARS):
            continue
        seen[id(value)] = value
        if _can_learn(value):
            yield name, value
        elif level < _MOST_LEVELS and left:
            held = [*itertools.islice(_references(value, user_code), min(left, _MOST_ITEMS))]
            left -= len(held)
            waiting += [(f"{name}.{key}" if key else name, each, level + 1) for key, each in held]


def _references(value: Any, user_code: UserCode) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return ((key if type(key) is str else "", each) for key, each in dict.items(value))
    if kind is FunctionType and user_code.owns(value):
        named = [(each.name, each.value) for each in functions.variables(value)]
        return [*named, *(("", each) for _, each in bytecode.defaults(value)), *vars(value).items()]
    if issubclass(kind, type | ModuleType):
        return vars(value).items() if user_code.owns(value) else ()
    if issubclass(kind, functools.partial):
        return [*(("", each) for each in (value.func, *value.args)), *value.keywords.items()]
    if kind in (MethodType, staticmethod, classmethod, _CACHE):
        return (("", each) for each in gc.get_referents(value))
    if issubclass(kind, CONTAINERS):
        return (("", each) for each in value)
    if _is_from(kind, ("treadle.", *_METRICS)):
        return ()
    return [*attributes(value).items(), ("", kind)]


def _can_learn(value: Any) -> bool:
    """Whether folds change it by using it. Data does not count, nor what gathers their results."""
    kind = type(value)
    if _is_tensor(value):
        return bool(value.is_leaf and value.requires_grad)
    if _is_from(kind, ("treadle.",)):
        return issubclass(kind, Learner)
    if _is_from(kind, _DATA + _METRICS):
        return False
    if _is_from(kind, ("sklearn.",)):
        return hasattr(kind, "partial_fit") or attributes(value).get("warm_start") is True
    stateful = hasattr(kind, "load_state_dict") or _is_from(kind, _LEARNING)
    return stateful or _is_generator(value)


def _parts(root: Any, user_code: UserCode, seen: dict[int, Any]) -> Iterator[Any]:
    """A model's layers, containers and arrays, but for those in `seen`, to which they are added."""
    waiting = [root]
    while waiting:
        part = waiting.pop()
        kind = type(part)
        if id(part) in seen or (_is_tensor(part) and not part.is_leaf):
            continue
        if frameworks.is_array(part) or _is_generator(part):
            inside = []
        elif issubclass(kind, CONTAINERS):
            inside = list(dict.values(part) if issubclass(kind, dict) else part)
        elif _is_from(kind, _DATA) or issubclass(kind, type):
            continue
        elif _can_learn(part) or _is_from(kind, _PARTS):
            inside = [*attributes(part).values()]
            if _is_from(kind, ("torch.jit.",)) and hasattr(kind, "parameters"):
                inside += [*part.parameters(), *part.buffers()]  # They are no attributes.
        elif user_code.owns(kind) and not hasattr(kind, "__getitem__"):
            inside = [*attributes(part).values()]
        else:
            continue
        seen[id(part)] = part
        yield part
        waiting += [each for each in inside if not issubclass(type(each), SCALARS)]


def _items(container: Any) -> list[Any]:
    if issubclass(type(container), dict):
        return list((OrderedDict if isinstance(container, OrderedDict) else dict).items(container))
    return list(container)


def _is_generator(value: Any) -> bool:
    return type(value) is np.random.RandomState or as_generator(value) is not None


def _is_from(kind: type, packages: tuple[str, ...]) -> bool:
    return any(f"{base.__module__}.".startswith(packages) for base in kind.__mro__)


def _is_tensor(value: Any) -> bool:
    framework = frameworks.owner(value)
    return framework is not None and framework.NAME == "torch"


def _is_keras_variable(value: Any) -> bool:
    kind = type(value)
    return _is_from(kind, ("keras.",)) and hasattr(kind, "numpy") and hasattr(value, "assign")


def _is_dense(tensor: Any) -> bool:
    return not tensor.is_meta and str(tensor.layout) == "torch.strided"


def _is_trained(part: Any) -> bool:
    if _is_tensor(part):
        return bool(part.requires_grad and _is_dense(part.data))
    return bool(_is_keras_variable(part) and part.trainable)


def _fingerprint(weight: Any) -> Hashable:
    return fingerprint(weight if _is_tensor(weight) else weight.numpy())
