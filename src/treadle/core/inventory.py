"""State that a run was not told of: finding it, saving it, and keeping validation out of it."""

import enum
import functools
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar

from treadle.core import frameworks
from treadle.core.bytecode import guards_of
from treadle.core.changes import Entry, copy_of, snapshot
from treadle.core.fingerprints import differing, fingerprint, sketch
from treadle.core.generators import ScriptGenerators, as_generator, generators_in, key_of, remade
from treadle.core.holders import (
    ABSENT,
    STATE_DICT,
    DataHolder,
    Holder,
    StateDictHolder,
    is_stateful,
)
from treadle.core.inspector import inspectors
from treadle.core.walk import CONTAINERS, SCALARS, FoundObject, defines, is_ours, is_users, walk
from treadle.errors import UsageError, warn

T = TypeVar("T")

STREAM_COLLATE = "batcher"
"""The root of a stream's collate. It may use its items up, so it cannot be tried twice."""

_MOST_DATA_HOLDERS = 16
_MOST_RESTING = 8
_MOST_ALIKE = 3
_MOST_CONSTANT_BYTES = 1 << 17


_SETTINGS = (bool, int, float, str)

_left: dict[int, dict[str, tuple[Any, str]]] = {}
"""By an object's id, each plain attribute as the script gave it, and as a run left it."""


@dataclass
class Roots:
    """What the script handed over, by name. A path starts with the first root that reaches it."""

    learner: Mapping[str, Any]
    data: Mapping[str, Any]
    handlers: Mapping[str, Any]
    tracked: Mapping[str, Any]


class Inventory:
    """`check_storable` refuses a value that no checkpoint could hold."""

    def __init__(
        self, roots: Callable[[], Roots], check_storable: Callable[[Any, str], None]
    ) -> None:
        self.generators = ScriptGenerators()
        self._roots = roots
        self._check_storable = check_storable
        self._entries: dict[str, Entry] = {}
        self._data_holders: list[DataHolder] = []
        self._data: dict[int, Any] = {}
        self._reached: set[int] = set()
        self._keys: dict[str, int] = {}
        self._unclaimed: dict[str, Any] = {}
        self._constants: dict[str, Any] = {}
        self._unchecked: dict[str, Any] = {}
        self._paths: dict[int, str] = {}
        self._looked = self._trained = self._stepped = self._pending = False
        self._refusal: UsageError | None = None

    def refresh(self, *, generators: bool = True) -> None:
        """Look again, as the script may have made more since. Stored state goes to what is new."""
        roots = self._roots()
        own = {name: value for name, value in roots.learner.items() if "eval_fn" not in name}
        named = {**own, **roots.learner, **roots.data, **roots.handlers, **roots.tracked}
        found = [each for each in walk(named) if not isinstance(each.value, SCALARS)]
        if generators:
            self._choose_data(found, roots)
        self._find_holders(found, roots, own)
        for path in [each for each in self._entries if each in self._unclaimed]:
            self._put(self._entries[path], self._unclaimed.pop(path))
            if self._stepped and self._entries[path].trains:
                warn(
                    "restored-late",
                    f"{path} was made during a step, and has only now got its stored state, so the "
                    "bits differ from an unbroken run's. Make it before the Run.",
                )
        self._stepped = False
        if generators:
            self._find_generators(found, roots)

    def _find_holders(self, found: list[FoundObject], roots: Roots, own: Mapping[str, Any]) -> None:
        old = {id(entry.holder.target): entry for entry in self._entries.values()}
        tracked, entries = [*roots.tracked.values()], {}
        finders = [each.holder_finder([*own.values()], tracked) for each in inspectors()]
        for each in found:
            holder = next((h for find in finders if (h := find(each)) is not None), None)
            holder = self._plain_holder(each, roots) if holder is None else holder
            if any(each.value is obj for obj in tracked) and not (holder and holder.is_layer):
                # It is saved as tracked, and only has to be kept from validation.
                plain = each.root in own and type(holder) is StateDictHolder
                holder = StateDictHolder(each.value, saves_weights=False) if plain else None
            if holder is None:
                continue
            entry = old.get(id(each.value))
            if entry is None or entry.holder.saves_weights != holder.saves_weights:
                first = {} if entry is None else entry.first
                entry = Entry(holder, each.root in own, first)
                # What is made after the run may be a copy of a model that was then restored.
                late = self._trained or (self._looked and entry.trains)
                if not (first or (late and holder.saves_weights)):
                    entry.first = {name: fingerprint(v) for name, v in holder.values().items()}
            # Any handler may be the first to name an object, so its name is left out if it can be.
            inside = each.path.removeprefix(each.root)
            path = f"handler{inside}" if inside and each.root in roots.handlers else each.path
            path = each.path if path in entries else path
            while path in entries:
                path += "'"
            entries[path] = entry
        self._entries, self._looked = entries, True
        holders = (entry.holder for entry in entries.values())
        self._data_holders = [each for each in holders if isinstance(each, DataHolder)]

    def _choose_data(self, met: list[FoundObject], roots: Roots) -> None:
        """Only so many, as they are looked at around every load. Those of handlers come first."""
        reached = self._reached = {id(each.value) for each in walk(roots.handlers)}
        reached |= {id(each.value) for each in met if each.root in roots.learner}
        found = [each.value for each in walk(roots.data) if _is_plain(each.value)]
        samplers = reached & {id(v) for name, v in roots.data.items() if name.endswith(".sampler")}
        found = [v for v in found if is_users(type(v)) or id(v) in samplers]
        found.sort(key=lambda v: id(v) not in reached)
        counts: Counter[type] = Counter()
        for value in found:
            kind = type(value)
            counts[kind] += 1
            # Many objects of one class that is no dataset are the samples.
            is_dataset = defines(kind, "__getitem__") or defines(kind, "__iter__")
            few = len(self._data) < _MOST_DATA_HOLDERS * (1 + (id(value) in reached))
            if few and (is_dataset or counts[kind] <= _MOST_ALIKE):
                self._data[id(value)] = value

    def _plain_holder(self, found: FoundObject, roots: Roots) -> Holder | None:
        value, kind = found.value, type(found.value)
        if not _is_plain(value):
            return None
        if found.root not in roots.data and is_stateful(value) and not defines(kind, "__iter__"):
            return StateDictHolder(value)
        own = is_users(kind) or kind is SimpleNamespace
        if own and found.root in roots.learner and not found.loose:
            return Holder(value, in_model=found.root.rpartition(".")[2] == "model")
        steers = id(value) in self._reached
        return DataHolder(value, steers=steers) if id(value) in self._data else None

    def _find_generators(self, found: list[FoundObject], roots: Roots) -> None:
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
            # Watching them costs time at every load, and many are never a fixed choice.
            in_data = each.root in roots.data and not each.root.endswith(STREAM_COLLATE)
            generator.resting = generator.get() if in_data and len(known) < _MOST_RESTING else None
            known[id(each.value)], self._paths[id(each.value)] = generator, each.path

    def user_code(self) -> dict[str, Any]:
        """What the script handed over, but for the data."""
        roots = self._roots()
        return {**roots.learner, **roots.handlers, **roots.tracked}

    def generator_keys(self) -> dict[str, int]:
        """The generators' keys, by path."""
        return self._keys

    def load_generator_keys(self, keys: Mapping[str, int]) -> None:
        """Those of the first launch, or of the main process."""
        self._keys |= keys
        for identity, generator in [*self.generators.known.items()]:
            generator.key = self._keys.get(self._paths.get(identity, ""), generator.key)

    def load_data(self, read: Callable[[], T]) -> T:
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

        self.refresh(generators=False)
        states = watched()
        # One that holds the time differs from itself.
        states = {name: mark for name, mark in watched().items() if mark == states[name]}
        before = {path: snapshot(entry.holder) for path, entry in self._entries.items()}
        entries, learnt = dict(self._entries), []
        held = (value for slots in before.values() for value, _, _ in slots.values())
        drawn = [(each, each.get()) for each in map(as_generator, held) if each is not None]
        try:
            yield
        finally:
            for generator, state in drawn:
                generator.set(state)
            for path, slots in before.items():
                learnt += [f"{path}.{name}" for name in entries[path].note_validation(slots)]
            self._pending = any(entry.undo for entry in entries.values())
            learnt += [name for name, mark in watched().items() if states.get(name, mark) != mark]
            if learnt:
                self._refusal = _learnt_in_validation(
                    learnt[0].removesuffix(f".{STATE_DICT}"), tracked is not None
                )
        self.check_consistent()

    def roll_back_validation(self) -> None:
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

    def state_before_validation(self, obj: Any) -> Any:
        """The state of a tracked object as it was before a validation changed it, or else None."""
        entries = (each for each in self._entries.values() if each.undo)
        found = next((each for each in entries if each.holder.target is obj), None)
        return None if found is None else found.unvalidated().get(STATE_DICT)

    def check_consistent(self) -> None:
        if self._refusal is not None:
            raise self._refusal

    def begin_training(self) -> None:
        """Refuse a fixed module that is not the first launch's. The script had its last say."""
        self._trained = True
        unchecked, self._unchecked = self._unchecked, {}
        for path in filter(unchecked.__contains__, self._entries):
            if names := differing(unchecked[path], self._sketch(self._entries[path])):
                self._unchecked = unchecked
                raise UsageError(
                    f"{path}.{min(names)} is not what it was at the run's first launch, and is too "
                    "large to have been saved unasked. Make it as it was, from the same seed or "
                    f"the same file, or pass Run(allow_changes=[{path!r}])."
                )

    def after_first_step(self) -> None:
        """Refuse what no checkpoint could hold, and restore what the step has made."""
        self._stepped = True
        self.state()

    def allow_changes(self, allowed: Callable[[str], bool]) -> None:
        for path in [*filter(allowed, self._unchecked)]:
            del self._unchecked[path], self._constants[path]

    def changes(self) -> dict[str, Any]:
        """By path, the slots that are no longer as the script made them."""
        self.refresh(generators=False)
        changed = {path: entry.changed() for path, entry in self._entries.items()}
        saved = {p: self._entries[p].holder.is_saved for p in changed}
        kept = {p: {k: v for k, v in each.items() if saved[p](k)} for p, each in changed.items()}
        return {path: slots for path, slots in kept.items() if slots}

    def state(self) -> dict[str, Any]:
        """By path, the slots to save."""
        self.refresh(generators=False)
        small, state = self._small_modules(), dict(self._unclaimed)
        for path, entry in self._entries.items():
            slots = (entry.holder.weights() if path in small else {}) | entry.changed(
                entry.restored
            )
            slots = {name: value for name, value in slots.items() if entry.holder.is_saved(name)}
            now = entry.holder.values() if slots else {}
            stored = {name: self._stored(entry, path, name, v) for name, v in slots.items()}
            stored = {name: value for name, value in stored.items() if value is not None}
            if kept := self._that_agree(entry, {name: slots[name] for name in stored}, now):
                state[path] = {name: stored[name] for name in kept}
            if path not in small and (fixed := entry.holder.weights().keys() - slots.keys()):
                self._constants.setdefault(path, self._sketch(entry, fixed))
        return state

    def loose_variables(self) -> dict[str, str]:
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

    def data_reaches_tracked(self) -> bool:
        """Whether loading may change what is tracked, and so leave it half changed by an error."""
        roots = self._roots()
        inside = (each.value for each in walk(roots.tracked) if as_generator(each.value))
        tracked = {*map(id, roots.tracked.values()), *map(id, inside)}
        return any(id(each.value) in tracked for each in walk(roots.data, streams=True))

    def constants(self) -> dict[str, Any]:
        """Sketches of the weights outside the model that `state` leaves to the script."""
        return self._constants

    def load(self, state: Mapping[str, Any], constants: Mapping[str, Any] | None = None) -> None:
        self._unclaimed = dict(state)
        if constants is not None:
            self._constants = dict(constants)
            self._unchecked = {path: v for path, v in constants.items() if path not in state}
        self.refresh(generators=False)
        for entry in self._entries.values():
            entry.holder.relink()

    def rollback_point(self, copied: Callable[[Any], Any]) -> Callable[[], None]:
        """A function that goes back to the present state, on the objects that are then in place."""
        state = copied(self.state())
        slots = [(entry.holder, snapshot(entry.holder)) for entry in self._entries.values()]

        def go_back() -> None:
            for holder, before in slots:
                now = holder.values()
                for name, (held, value, mark) in before.items():
                    if not holder.is_trained(name) and fingerprint(now.get(name, ABSENT)) != mark:
                        holder.put(name, copy_of(value), into=held)
            self.load(copied(state))

        return go_back

    def record_final_settings(self) -> None:
        """A notebook may hand the same objects to a new run, which must not take this for edits."""
        for entry in self._entries.values():
            holder = entry.holder
            left = {
                name: (holder.given[name], repr(value))
                for name, value in holder.values().items()
                if type(value) in _SETTINGS and type(holder.given.get(name)) in _SETTINGS
                if holder.given[name] != value
            }
            if left and id(holder.target) not in _left:
                with suppress(TypeError):  # It cannot be referred to weakly.
                    weakref.finalize(holder.target, _left.pop, id(holder.target), None)
                    _left[id(holder.target)] = {}
            _left.get(id(holder.target), {}).update(left)

    def restore_initial_settings(self) -> None:
        """Before a resume, undo what an earlier run in this process did to these very objects."""
        for entry in self._entries.values():
            holder = entry.holder
            for name, (given, left) in _left.get(id(holder.target), {}).items():
                if repr(holder.values().get(name)) == left:
                    holder.put(name, given)
                    holder.given[name], entry.first[name] = given, fingerprint(given)

    def _small_modules(self) -> set[str]:
        """Saved though unchanged, for a script that does not seed them. They share an allowance."""
        sizes = {path: _size(entry.holder.weights()) for path, entry in self._entries.items()}
        fits = sum(sizes.values()) <= _MOST_CONSTANT_BYTES
        return {path for path, size in sizes.items() if size and fits}

    def _sketch(self, entry: Entry, names: Any = None) -> dict[str, Any]:
        weights = entry.holder.weights() if entry.trains else {}
        chosen = (name for name in weights if names is None or name in names)
        return {
            name: v for name in chosen for v in sketch(entry.holder.weight_sample(name)).values()
        }

    def _stored(self, entry: Entry, path: str, name: str, value: Any) -> dict[str, Any] | None:
        if (generator := as_generator(value)) is not None:
            return {"generator": generator.kind, "value": generator.get()}
        try:
            stored = entry.holder.pack(name, value, f"{path}.{name}")
            self._check_storable(stored, f"{path}.{name}")
        except (UsageError, RecursionError):
            if entry.holder.is_trained(name):
                raise
            return None
        return stored

    def _put(self, entry: Entry, slots: Mapping[str, Any]) -> None:
        for name, stored in slots.items():
            if "generator" in stored:
                entry.holder.put(name, remade(stored["generator"], stored["value"]))
            else:
                entry.holder.unpack(name, stored)
            entry.restored.add(name)

    def _that_agree(
        self, entry: Entry, slots: Mapping[str, Any], now: Mapping[str, Any]
    ) -> list[str]:
        """Leave out what may stand for something that is left out: a flag, or a cache's key."""
        others = (
            k for k, v in now.items() if k not in slots and entry.first.get(k) != fingerprint(v)
        )
        lost = [name for name in others if not self._is_storable(now[name])] if slots else []
        kind: type = type(entry.holder.target)
        out = {guard for name in lost for guard in guards_of(kind, name)}
        flags = {name for name in slots if isinstance(now.get(name), bool)} - {"training"}
        out |= flags if flags and (lost or entry.holder.gained_parts()) else set()
        return [name for name in slots if name not in out]

    def _is_storable(self, value: Any) -> bool:
        with suppress(UsageError):
            self._check_storable(value, "")
            return True
        return as_generator(value) is not None


def _is_plain(value: Any) -> bool:
    kind: type = type(value)
    others = issubclass(kind, (*CONTAINERS, *SCALARS, enum.Enum)) or frameworks.is_array(value)
    return not (others or _is_code(kind) or is_ours(value))


@functools.lru_cache(maxsize=1024)
def _is_code(kind: type) -> bool:
    return issubclass(kind, type) or kind.__module__ in ("builtins", "functools")


def _kind_of_variable(value: Any) -> str | None:
    if isinstance(value, int | float):
        return "counter" if type(value) is int else "value"
    if isinstance(value, list | deque | set):
        return "collection"
    return "array" if frameworks.is_array(value) else None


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
