"""State that a run was not told of: finding it, saving it, and keeping validation out of it."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, TypeVar

from treadle import frameworks
from treadle.core.fingerprints import differing, fingerprint, sketch
from treadle.core.generators import Generators, as_generator, generators_in, key_of, remade
from treadle.core.holders import ABSENT, STATE_DICT, DataAttributes, Holder, Stateful, is_stateful
from treadle.core.inspector import inspector_of, inspectors
from treadle.core.walk import CONTAINERS, SCALARS, Found, is_ours, is_users, walk
from treadle.errors import UsageError

T = TypeVar("T")

STREAM_COLLATE = "batcher"
"""The root of a stream's collate. It may use its items up, so it cannot be tried twice."""

_MOST_DATA_HOLDERS = 32
_MOST_ALIKE = 3
_MOST_CONSTANT_BYTES = 1 << 17


@dataclass
class Roots:
    """What the script handed over, by name. A path starts with the first root that reaches it."""

    learner: Mapping[str, Any]
    data: Mapping[str, Any]
    handlers: Mapping[str, Any]
    tracked: Mapping[str, Any]


@dataclass
class _Entry:
    holder: Holder
    trains: bool
    """Whether a training step can reach it."""
    first: dict[str, Hashable] = field(default_factory=dict)
    """Its slots' fingerprints as the script made it. A slot that is not here counts as changed."""
    undo: dict[str, tuple[Any, Any, Hashable]] = field(default_factory=dict)
    """For each slot that a validation changed: its object, its value, and how it was left."""

    def unvalidated(self) -> dict[str, Any]:
        """The slots, as they would be with no validation."""
        values = self.holder.values()
        for name, (_, before, left) in self.undo.items():
            if fingerprint(values.get(name, ABSENT)) == left:
                values[name] = before
        return values

    def changed(self) -> dict[str, Any]:
        """The slots that training or a handler changed."""
        values = self.unvalidated()
        return {
            name: value
            for name, value in values.items()
            if value is not ABSENT and self.first.get(name) != fingerprint(value)
        }


class Inventory:
    """`check_storable` refuses a value that no checkpoint could hold."""

    def __init__(
        self, roots: Callable[[], Roots], check_storable: Callable[[Any, str], None]
    ) -> None:
        self.generators = Generators()
        self._roots = roots
        self._check_storable = check_storable
        self._entries: dict[str, _Entry] = {}
        self._data_holders: list[DataAttributes] = []
        self._keys: dict[str, int] = {}
        self._unclaimed: dict[str, Any] = {}
        self._constants: dict[str, Any] = {}
        self._unchecked: dict[str, Any] = {}
        self._paths: dict[int, str] = {}
        self._looked = self._trained = self._pending = False
        self._refusal: UsageError | None = None

    def update(self, *, generators: bool = True) -> None:
        """Look again, as the script may have made more since. Stored state goes to what is new."""
        roots = self._roots()
        own = {name: value for name, value in roots.learner.items() if "eval_fn" not in name}
        named = {**own, **roots.learner, **roots.data, **roots.handlers, **roots.tracked}
        found = [each for each in walk(named) if not isinstance(each.value, SCALARS)]
        self._find_holders(found, roots, own)
        for path in self._unclaimed.keys() & self._entries.keys():
            self._put(self._entries[path], self._unclaimed.pop(path))
        if generators:
            self._find_generators(found, roots)

    def _find_holders(self, found: list[Found], roots: Roots, own: Mapping[str, Any]) -> None:
        old = {id(entry.holder.target): entry for entry in self._entries.values()}
        tracked, entries = [*roots.tracked.values()], {}
        finders = [each.holder_finder([*own.values()], tracked) for each in inspectors()]
        self._data_holders = []
        for each in found:
            holder = next((h for find in finders if (h := find(each)) is not None), None)
            holder = _plain_holder(each, roots) if holder is None else holder
            if any(each.value is obj for obj in tracked) and not (holder and holder.is_layer):
                # It is saved as tracked, and only has to be kept from validation.
                plain = each.root in own and type(holder) is Stateful
                holder = Stateful(each.value, saves_weights=False) if plain else None
            if holder is None:
                continue
            entry = old.get(id(each.value))
            if entry is None or entry.holder.saves_weights != holder.saves_weights:
                first = {} if entry is None else entry.first
                entry = _Entry(holder, each.root in own, first)
                # What is made after the run may be a copy of a model that was then restored.
                late = self._trained or (self._looked and entry.trains)
                if not (first or (late and holder.saves_weights)):
                    entry.first = {name: fingerprint(v) for name, v in holder.values().items()}
            if isinstance(entry.holder, DataAttributes):
                # Many objects of one class are the samples.
                alike = sum(type(h.target) is type(each.value) for h in self._data_holders)
                if len(self._data_holders) == _MOST_DATA_HOLDERS or alike == _MOST_ALIKE:
                    continue
                self._data_holders.append(entry.holder)
            path = each.path
            while path in entries:
                path += "'"
            entries[path] = entry
        self._entries, self._looked = entries, True

    def _find_generators(self, found: list[Found], roots: Roots) -> None:
        known, ignored = self.generators.known, self.generators.ignored
        layers = {id(e.holder.target) for e in self._entries.values() if e.holder.is_layer}
        tracked = {id(obj) for obj in roots.tracked.values()}
        others = {id(v) for v in (*roots.learner.values(), *roots.data.values())} - tracked
        for each, _ in generators_in(walk(roots.tracked, layers | others)):
            ignored[id(each.value)] = each.value
            known.pop(id(each.value), None)
        by_target = {id(entry.holder.target): entry for entry in self._entries.values()}
        for each, generator in generators_in(found):
            if id(each.value) in known or id(each.value) in ignored:
                continue
            # One that a layer made as it ran is saved with the layer's attributes.
            entry = by_target.get(id(each.owner))
            if entry and any(value is each.value for value in entry.changed().values()):
                continue
            generator.key = self._keys.setdefault(each.path, key_of(generator.get()))
            generator.advances = each.root not in roots.data or each.root.endswith(STREAM_COLLATE)
            known[id(each.value)], self._paths[id(each.value)] = generator, each.path

    def keys(self) -> dict[str, int]:
        """The generators' keys, by path."""
        return self._keys

    def take_keys(self, keys: Mapping[str, int]) -> None:
        """Those of the first launch, or of the main process."""
        self._keys |= keys
        for identity, generator in [*self.generators.known.items()]:
            generator.key = self._keys.get(self._paths.get(identity, ""), generator.key)

    def reading(self, read: Callable[[], T]) -> T:
        """Call what loads data. What a dataset changes as it is read belongs to this process."""
        before = [(holder, holder.marks()) for holder in self._data_holders]
        try:
            return read()
        finally:
            for holder, marks in before:
                holder.ignore_changes_since(marks)

    @contextmanager
    def validating(self, tracked: Callable[[], Mapping[str, Any]] | None) -> Iterator[None]:
        """Note what the passes change. Handlers may still read that, so `undo` comes later.

        `tracked` gives the states that must not change, if a plain function that also trains makes
        the passes.
        """

        def watched() -> dict[str, Hashable]:
            return {} if tracked is None else {k: fingerprint(v) for k, v in tracked().items()}

        self.update(generators=False)
        states = watched()
        # One that holds the time differs from itself.
        states = {name: mark for name, mark in watched().items() if mark == states[name]}
        before = {path: _snapshot(entry.holder) for path, entry in self._entries.items()}
        entries, learnt = dict(self._entries), []
        held = (value for slots in before.values() for value, _, _ in slots.values())
        drawn = [(each, each.get()) for each in map(as_generator, held) if each is not None]
        try:
            yield
        finally:
            for generator, state in drawn:
                generator.set(state)
            for path, slots in before.items():
                learnt += [f"{path}.{name}" for name in self._note(entries[path], slots)]
            learnt += [name for name, mark in watched().items() if states.get(name, mark) != mark]
            if learnt:
                self._refusal = _learnt_in_validation(learnt[0], tracked is not None)
        self.check_whole()

    def _note(self, entry: _Entry, before: Mapping[str, tuple[Any, Any, Hashable]]) -> list[str]:
        """Remember how to undo a validation, and name the slots where that cannot be done."""
        holder, now, learnt = entry.holder, entry.holder.values(), []
        for name in before.keys() | now.keys():
            held, value, mark = before.get(name, (ABSENT, ABSENT, fingerprint(ABSENT)))
            if (left := fingerprint(now.get(name, ABSENT))) == mark:
                continue
            if holder.is_learnt(name):
                learnt += [name] * entry.trains
            elif holder.is_shipped(name):
                holder.put(name, value, into=held)
            elif holder.is_undone(name):
                earlier = entry.undo.get(name)
                kept = earlier[:2] if earlier and earlier[2] == mark else (held, value)
                entry.undo[name], self._pending = (*kept, left), True
        return sorted(learnt)

    def undo(self) -> None:
        """Put back what validations changed, unless a handler has changed it since."""
        if not self._pending:
            return
        for entry in self._entries.values():
            now = entry.holder.values() if entry.undo else {}
            back = {
                name: slot[:2]
                for name, slot in entry.undo.items()
                if fingerprint(now.get(name, ABSENT)) == slot[2]
            }
            values = {name: value for name, (_, value) in back.items()}
            for name in self._that_agree(entry, values, now):
                entry.holder.put(name, back[name][1], into=back[name][0])
            entry.undo = {}
        self._pending = False

    def unvalidated(self, obj: Any) -> Any:
        """The state of a tracked object as it was before a validation changed it, or else None."""
        entries = (each for each in self._entries.values() if each.undo)
        found = next((each for each in entries if each.holder.target is obj), None)
        return None if found is None else found.unvalidated().get(STATE_DICT)

    def check_whole(self) -> None:
        if self._refusal is not None:
            raise self._refusal

    def begin_training(self) -> None:
        """Refuse a fixed module that is not the first launch's. The script had its last say."""
        self._trained = True
        unchecked, self._unchecked = self._unchecked, {}
        for path in unchecked.keys() & self._entries.keys():
            if names := differing(unchecked[path], self._sketch(self._entries[path])):
                self._unchecked = unchecked
                raise UsageError(
                    f"{path}.{min(names)} is not what it was at the run's first launch, and is too "
                    "large to have been saved unasked. Make it as it was, from the same seed or "
                    f"the same file, or pass Run(allow_changes=[{path!r}])."
                )

    def allow(self, allowed: Callable[[str], bool]) -> None:
        for path in [*filter(allowed, self._unchecked)]:
            del self._unchecked[path], self._constants[path]

    def changes(self) -> dict[str, Any]:
        """By path, the slots that are no longer as the script made them."""
        self.update(generators=False)
        changed = {path: entry.changed() for path, entry in self._entries.items()}
        saved = {p: self._entries[p].holder.is_saved for p in changed}
        kept = {p: {k: v for k, v in each.items() if saved[p](k)} for p, each in changed.items()}
        return {path: slots for path, slots in kept.items() if slots}

    def state(self) -> dict[str, Any]:
        """By path, the slots to save."""
        self.update(generators=False)
        small, state = self._small_modules(), dict(self._unclaimed)
        for path, entry in self._entries.items():
            slots = (entry.holder.weights() if path in small else {}) | entry.changed()
            slots = {name: value for name, value in slots.items() if entry.holder.is_saved(name)}
            now = entry.holder.values() if slots else {}
            stored = {name: self._stored(entry, path, name, v) for name, v in slots.items()}
            stored = {name: value for name, value in stored.items() if value is not None}
            if kept := self._that_agree(entry, {name: slots[name] for name in stored}, now):
                state[path] = {name: stored[name] for name in kept}
            if path not in small and (fixed := entry.holder.weights().keys() - slots.keys()):
                self._constants.setdefault(path, self._sketch(entry, fixed))
        return state

    def unsaved(self) -> dict[str, str]:
        """A digest of each of the script's loose variables, under a name like `the counter n`."""
        roots = self._roots()
        saved = {
            id(entry.holder.target) for entry in self._entries.values() if entry.holder.is_layer
        }
        skip = {id(obj) for obj in roots.tracked.values()}
        found = {}
        for each in walk({**roots.learner, **roots.data, **roots.handlers}, skip):
            value, owner = each.value, each.owner
            own = is_users(owner if isinstance(owner, FunctionType) else type(owner))
            if own and id(owner) not in saved and (kind := _kind_of_variable(value)):
                mark = len(value) if kind == "collection" else fingerprint(value)
                found[f"the {kind} {each.path}"] = str(key_of(mark))
        return found

    def constants(self) -> dict[str, Any]:
        """Sketches of the weights outside the model that `state` leaves to the script."""
        return self._constants

    def load(self, state: Mapping[str, Any], constants: Mapping[str, Any] | None = None) -> None:
        self._unclaimed = dict(state)
        if constants is not None:
            self._constants = dict(constants)
            self._unchecked = {path: v for path, v in constants.items() if path not in state}
        self.update(generators=False)
        for entry in self._entries.values():
            entry.holder.relink()

    def _small_modules(self) -> set[str]:
        """Saved though unchanged, for a script that does not seed them. They share an allowance."""
        sizes = {path: _size(entry.holder.weights()) for path, entry in self._entries.items()}
        fits = sum(sizes.values()) <= _MOST_CONSTANT_BYTES
        return {path for path, size in sizes.items() if size and fits}

    def _sketch(self, entry: _Entry, names: Any = None) -> dict[str, Any]:
        weights = entry.holder.weights() if entry.trains else {}
        chosen = (name for name in weights if names is None or name in names)
        return {name: v for name in chosen for v in sketch(entry.holder.corner(name)).values()}

    def _stored(self, entry: _Entry, path: str, name: str, value: Any) -> dict[str, Any] | None:
        if (generator := as_generator(value)) is not None:
            return {"generator": generator.kind, "value": generator.get()}
        try:
            stored = entry.holder.pack(name, value, f"{path}.{name}")
            self._check_storable(stored, f"{path}.{name}")
        except UsageError:
            if entry.holder.is_learnt(name):
                raise
            return None
        return stored

    def _put(self, entry: _Entry, slots: Mapping[str, Any]) -> None:
        for name, stored in slots.items():
            if "generator" in stored:
                entry.holder.put(name, remade(stored["generator"], stored["value"]))
            else:
                entry.holder.unpack(name, stored)
            # A notebook may have handed over the very object that was trained.
            entry.first.pop(name, None)

    def _that_agree(
        self, entry: _Entry, slots: Mapping[str, Any], now: Mapping[str, Any]
    ) -> list[str]:
        """Leave out flags where the object has gained what they may stand for, such as a hook."""
        if not any(isinstance(value, bool) or value is ABSENT for value in slots.values()):
            return [*slots]
        others = (
            v for k, v in now.items() if k not in slots and entry.first.get(k) != fingerprint(v)
        )
        if entry.holder.gained_parts() or not all(map(self._is_storable, others)):
            return [name for name in slots if not isinstance(now.get(name), bool)]
        return [*slots]

    def _is_storable(self, value: Any) -> bool:
        with suppress(UsageError):
            self._check_storable(value, "")
            return True
        return as_generator(value) is not None


def _plain_holder(found: Found, roots: Roots) -> Holder | None:
    value = found.value
    kind: type = type(value)
    if (
        not hasattr(value, "__dict__")
        or _is_code(kind)
        or is_ours(value)
        or isinstance(value, CONTAINERS)
    ):
        return None
    if found.root in roots.data:
        return DataAttributes(value) if is_users(kind) else None
    if is_stateful(value) and not hasattr(kind, "__iter__"):
        return Stateful(value)
    handed = found.root in roots.learner and not found.loose
    return Holder(value) if handed and is_users(kind) else None


@functools.lru_cache(maxsize=1024)
def _is_code(kind: type) -> bool:
    return issubclass(kind, type) or kind.__module__ in ("builtins", "functools")


def _kind_of_variable(value: Any) -> str | None:
    if isinstance(value, int | float):
        return "counter" if type(value) is int else "value"
    if isinstance(value, list | deque | set):
        return "collection"
    return "array" if frameworks.is_array(value) else None


def _snapshot(holder: Holder) -> dict[str, tuple[Any, Any, Hashable]]:
    return {
        name: (value, None if holder.is_learnt(name) else _copied(value), fingerprint(value))
        for name, value in holder.values().items()
    }


def _copied(value: Any, depth: int = 4) -> Any:
    """Arrays and containers are copied, and all else is shared."""
    if isinstance(value, SCALARS):
        return value
    if (framework := frameworks.owner(value)) and (inspector := inspector_of(value)):
        return value if inspector.is_variable(value) else framework.hold(value)
    if frameworks.is_array(value) or isinstance(value, set):
        return value.copy()
    if type(value) is tuple and depth:
        return tuple(_copied(item, depth - 1) for item in value)
    if not isinstance(value, dict | list | deque) or not _is_stock(type(value)):
        return value
    twin = copy.copy(value)
    for key in (
        (twin if isinstance(twin, dict) else range(len(twin))) if depth and len(twin) < 1024 else ()
    ):
        twin[key] = _copied(twin[key], depth - 1)
    return twin


def _is_stock(kind: type) -> bool:
    return kind.__module__ in ("builtins", "collections")


def _size(arrays: Mapping[str, Any]) -> int:
    return sum(array.nbytes for array in arrays.values())


def _learnt_in_validation(name: str, shared_function: bool) -> UsageError:
    way_out = (
        "The function that trains also validates. Give validation one that only measures: "
        "treadle.Function(train_fn, eval_fn=...)."
        if shared_function
        else "Let eval_fn work on a copy, as from copy.deepcopy."
    )
    return UsageError(
        f"A validation changed {name}, so training would learn from the validation data. "
        f"{way_out} This Run cannot go on or be saved."
    )
