"""What the inventory knows of one holder: how it was at first, and what a validation did to it."""

import copy
from collections import deque
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from treadle.core import frameworks
from treadle.core.fingerprints import fingerprint
from treadle.core.holders import ABSENT, Holder
from treadle.core.inspector import inspector_of
from treadle.core.walk import SCALARS


@dataclass
class Entry:
    holder: Holder
    trains: bool
    """Whether a training step can reach it."""
    first: dict[str, Hashable] = field(default_factory=dict)
    """Its slots' fingerprints as the script made it. A slot that is not here counts as changed."""
    restored: set[str] = field(default_factory=set)
    """These are saved again in any case: a notebook may hand over the object that was trained."""
    undo: dict[str, tuple[Any, Any, Hashable]] = field(default_factory=dict)
    """For each slot that a validation changed: its object, its value, and how it was left."""

    def unvalidated(self) -> dict[str, Any]:
        """The slots, as they would be with no validation."""
        values = self.holder.values()
        for name, (_, before, left) in self.undo.items():
            if fingerprint(values.get(name, ABSENT)) == left:
                values[name] = before
        return values

    def changed(self, also: Container[str] = ()) -> dict[str, Any]:
        """The slots that training or a handler changed."""
        values = self.unvalidated()
        return {
            name: value
            for name, value in values.items()
            if value is not ABSENT and (name in also or self.first.get(name) != fingerprint(value))
        }

    def note_validation(self, before: Mapping[str, tuple[Any, Any, Hashable]]) -> list[str]:
        """Remember how to undo a validation, and name the slots where that cannot be done."""
        holder, now, learnt = self.holder, self.holder.values(), []
        if any(holder.is_trained(name) and slot[2] is None for name, slot in before.items()):
            return []  # It is a lazy layer, which has only now been made.
        for name in {**before, **now}:
            held, value, mark = before.get(name, (ABSENT, ABSENT, fingerprint(ABSENT)))
            if (left := fingerprint(now.get(name, ABSENT))) == mark:
                continue
            if holder.is_trained(name):
                learnt += [name] * self.trains
            elif holder.is_buffer(name):
                holder.put(name, value, into=held)
            elif holder.rolls_back(name):
                earlier = self.undo.get(name)
                kept = earlier[:2] if earlier and earlier[2] == mark else (held, value)
                self.undo[name] = (*kept, left)
        return sorted(learnt)


def snapshot(holder: Holder) -> dict[str, tuple[Any, Any, Hashable]]:
    def copied(name: str, value: Any) -> Any:
        if holder.is_trained(name):
            return None
        framework = frameworks.owner(value)
        return framework.hold(value) if framework and holder.is_buffer(name) else copy_of(value)

    return {k: (v, copied(k, v), fingerprint(v)) for k, v in holder.values().items()}


def copy_of(value: Any, most: int = 1 << 16) -> Any:
    """Arrays and containers are copied, as deep as about `most` items allow. All else is shared."""
    kind = type(value)
    if issubclass(kind, SCALARS):
        return value
    if (framework := frameworks.owner(value)) and (inspector := inspector_of(value)):
        return value if inspector.is_variable(value) else framework.hold(value)
    if issubclass(kind, np.ndarray | set):
        return value.copy()
    if not (issubclass(kind, dict | list | deque | tuple) and _is_stock(kind)):
        return value
    share = most // max(len(value), 2)
    if kind is tuple:
        return tuple(copy_of(item, share) for item in value) if share else value
    twin = copy.copy(value)
    for key in (twin if isinstance(twin, dict) else range(len(twin))) if share else ():
        twin[key] = copy_of(twin[key], share)
    return twin


def _is_stock(kind: type) -> bool:
    return kind.__module__ in ("builtins", "collections")
