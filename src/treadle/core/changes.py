"""One holder's history: how the script made it, what has changed since, and what to save of it."""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Container, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from treadle.core import frameworks
from treadle.core.bytecode import guards_of
from treadle.core.fingerprints import Sketch, fingerprint, sketch
from treadle.core.generators import as_generator, new_generator
from treadle.core.holders import ABSENT, Holder
from treadle.core.inspector import inspector_of
from treadle.core.walk import SCALARS
from treadle.errors import UsageError

StorableCheck = Callable[[Any, str], None]
"""Takes a value and its name, and refuses it if no checkpoint could hold it."""

_SETTINGS = (bool, int, float, str)

_final_settings: dict[int, dict[str, tuple[Any, str]]] = {}
"""By an object's id, each plain attribute as the script gave it, and as a run left it."""


class SlotSnapshot(NamedTuple):
    """A slot's object, a copy of its contents, and a fingerprint."""

    original: Any
    contents: Any
    mark: Hashable


@dataclass
class HolderRecord:
    holder: Holder
    trains: bool
    """Whether a training step can reach it."""
    check_storable: StorableCheck
    initial: dict[str, Hashable] = field(default_factory=dict)
    """Its slots' fingerprints as the script made it. A slot that is not here counts as changed."""
    restored: set[str] = field(default_factory=set)
    """These are saved again in any case: a notebook may hand over the object that was trained."""
    validated: dict[str, SlotSnapshot] = field(default_factory=dict)
    """The slots that a validation changed: as they were, with the fingerprint that it left."""
    origin: dict[str, tuple[Any, Any]] | None = None
    """Each slot's object and its contents as the script made them, if the run may go back."""

    def without_validation(self) -> dict[str, Any]:
        """The slots, as they would be with no validation."""
        values = self.holder.values()
        return values | {name: slot.contents for name, slot in self._untouched(values).items()}

    def _untouched(self, values: Mapping[str, Any]) -> dict[str, SlotSnapshot]:
        """What a validation changed, unless a handler has changed it since."""
        slots = self.validated.items()
        return {k: slot for k, slot in slots if fingerprint(values.get(k, ABSENT)) == slot.mark}

    def changed(self, also: Container[str] = ()) -> dict[str, Any]:
        """The slots that training or a handler changed."""
        return {
            name: v
            for name, v in self.without_validation().items()
            if v is not ABSENT and (name in also or self.initial.get(name) != fingerprint(v))
        }

    def saved(self, slots: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the slots that nothing else saves."""
        return {name: value for name, value in slots.items() if self.holder.is_saved(name)}

    def snapshot(self) -> dict[str, SlotSnapshot]:
        def copied(name: str, value: Any) -> Any:
            if self.holder.is_trained(name):
                return None
            framework = self.holder.is_buffer(name) and frameworks.owner(value)
            return framework.hold(value) if framework else copy_of(value)

        slots = self.holder.values().items()
        return {name: SlotSnapshot(v, copied(name, v), fingerprint(v)) for name, v in slots}

    def revert(self, before: Mapping[str, SlotSnapshot]) -> None:
        """Go back to a snapshot, which can be used again."""
        holder, now = self.holder, self.holder.values()
        for name, slot in before.items():
            if not holder.is_trained(name) and fingerprint(now.get(name, ABSENT)) != slot.mark:
                holder.put(name, copy_of(slot.contents), into=slot.original)

    def keep_origin(self) -> None:
        if self.origin is not None:
            return
        changed = self.changed()
        self.restored |= changed.keys()
        slots = self.saved(self.without_validation()).items()
        weights = self.holder.weights()
        self.origin = {
            name: (value, _on_host(value) if name in weights else copy_of(value))
            for name, value in slots
            if name not in changed and value is not ABSENT
        }

    def revert_to_origin(self, path: str) -> None:
        holder, origin = self.holder, self.origin or {}
        for name in self.pack(path, self.saved(self.changed())):
            if name in origin:
                holder.put(name, copy_of(origin[name][1]), into=origin[name][0])
            elif name not in self.restored and not holder.is_trained(name):
                holder.put(name, holder.given.get(name, ABSENT))

    def undo(self, before: Mapping[str, SlotSnapshot]) -> bool:
        """Take back all that came after a snapshot, and say whether that could be done."""
        holder, now = self.holder, self.holder.values()
        absent = SlotSnapshot(ABSENT, ABSENT, fingerprint(ABSENT))
        slots = {name: before.get(name, absent) for name in {**before, **now}}
        changed = {k: v for k, v in slots.items() if fingerprint(now.get(k, ABSENT)) != v.mark}
        if any(map(holder.is_trained, changed)):
            return False
        for name in self._consistent(changed):
            holder.put(name, changed[name].contents, into=changed[name].original)
        return True

    def after_validation(self, before: Mapping[str, SlotSnapshot]) -> list[str]:
        """Remember how to roll a validation back, and name the slots where that cannot be done."""
        holder, now, trained = self.holder, self.holder.values(), []
        if any(holder.is_trained(name) and slot.mark is None for name, slot in before.items()):
            return []  # It is a lazy layer, which has only now been made.
        for name in {**before, **now}:
            slot = before.get(name) or SlotSnapshot(ABSENT, ABSENT, fingerprint(ABSENT))
            if (mark := fingerprint(now.get(name, ABSENT))) == slot.mark:
                continue
            if holder.is_trained(name):
                trained.append(name)
            elif holder.is_buffer(name):
                holder.put(name, slot.contents, into=slot.original)
            elif holder.rolls_back(name):
                earlier = self.validated.get(name)
                oldest = earlier if earlier and earlier.mark == slot.mark else slot
                self.validated[name] = oldest._replace(mark=mark)
        return sorted(trained) if self.trains else []

    def roll_back_validation(self) -> None:
        slots = self._untouched(self.holder.values()) if self.validated else {}
        for name in self._consistent(slots):
            self.holder.put(name, slots[name].contents, into=slots[name].original)
        self.validated = {}

    def pack(self, path: str, slots: Mapping[str, Any]) -> dict[str, Any]:
        """What a checkpoint holds of these slots."""
        packed = {}
        for name, value in slots.items():
            if (generator := as_generator(value)) is not None:
                packed[name] = {"generator": generator.kind, "value": generator.get()}
                continue
            try:
                stored = self.holder.pack(name, value, f"{path}.{name}")
                self.check_storable(stored, f"{path}.{name}")
                packed[name] = stored
            except (UsageError, RecursionError):
                if self.holder.is_trained(name):
                    raise
        return {name: packed[name] for name in self._consistent(packed)}

    def unpack(self, packed: Mapping[str, Any]) -> None:
        for name, stored in packed.items():
            if "generator" in stored:
                self.holder.put(name, new_generator(stored["generator"], stored["value"]))
            else:
                self.holder.unpack(name, stored)
            self.restored.add(name)

    def _consistent(self, slots: Mapping[str, Any]) -> list[str]:
        """Leave out what may stand for something that is left out: a flag, or a cache's key."""
        if not slots:
            return []
        now = self.holder.values()
        kind: type = type(self.holder.target)
        others = (k for k in now if k not in slots and self.initial.get(k) != fingerprint(now[k]))
        lost = [name for name in others if not self._is_storable(now[name])]
        left_out = {guard for name in lost for guard in guards_of(kind, name)}
        flags = {name for name in slots if isinstance(now.get(name), bool)} - {"training"}
        if flags and (lost or self.holder.gained_parts()):
            left_out |= flags
        return [name for name in slots if name not in left_out]

    def _is_storable(self, value: Any) -> bool:
        with suppress(UsageError):
            self.check_storable(value, "")
            return True
        return as_generator(value) is not None

    def sketch_weights(self, but: Container[str] = ()) -> Sketch:
        names = [name for name in self.holder.weights() if name not in but] if self.trains else []
        return {name: v for name in names for v in sketch(self.holder.weight_sample(name)).values()}

    def record_final_settings(self) -> None:
        target, given = self.holder.target, self.holder.given
        edited = {
            name: (given[name], repr(value))
            for name, value in self.holder.values().items()
            if type(value) in _SETTINGS and type(given.get(name)) in _SETTINGS
            if given[name] != value
        }
        if edited and id(target) not in _final_settings:
            with suppress(TypeError):  # It cannot be referred to weakly.
                weakref.finalize(target, _final_settings.pop, id(target), None)
                _final_settings[id(target)] = {}
        _final_settings.get(id(target), {}).update(edited)

    def restore_initial_settings(self) -> None:
        holder = self.holder
        for name, (given, final) in _final_settings.get(id(holder.target), {}).items():
            if repr(holder.values().get(name)) == final:
                holder.put(name, given)
                holder.given[name], self.initial[name] = given, fingerprint(given)


def _on_host(weight: Any) -> Any:
    """A copy that takes no room on the device, since it may be of a whole teacher."""
    framework = frameworks.owner(weight)
    return framework.to_host(framework.hold(weight)) if framework else copy_of(weight)


def copy_of(value: Any, most: int = 1 << 16) -> Any:
    """Arrays and containers are copied, as deep as about `most` items allow. All else is shared."""
    kind = type(value)
    if issubclass(kind, SCALARS):
        return value
    if (framework := frameworks.owner(value)) and (inspector := inspector_of(value)):
        return value if inspector.is_variable(value) else framework.hold(value)
    if issubclass(kind, np.ndarray | set):
        return value.copy()
    is_stock = kind.__module__ in ("builtins", "collections")
    if not (is_stock and issubclass(kind, dict | list | deque | tuple)):
        return value
    share = most // max(len(value), 2)
    if kind is tuple:
        return tuple(copy_of(item, share) for item in value) if share else value
    twin = copy.copy(value)
    for key in (twin if isinstance(twin, dict) else range(len(twin))) if share else ():
        twin[key] = copy_of(twin[key], share)
    return twin
