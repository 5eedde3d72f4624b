"""What a script does to the state between pieces of work, which must count once.

A resumed script runs from its top, so `lr *= 0.1` between two fits would meet a state that has it.
The stretch of the script between two pieces of work is called a gap.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from treadle.core.distributed import Group
from treadle.core.fingerprints import fingerprint
from treadle.core.trees import map_leaves
from treadle.core.walk import SCALARS
from treadle.engine.script_state import ScriptState
from treadle.engine.state import RunState
from treadle.learners.protocol import Learner, State
from treadle.metrics.values import hold, to_host

_START = "start"
_LEARNERS = ("weights", "learner")
# A script may call `fit` in a long loop, and every checkpoint holds what is recorded of its gaps.
_MOST_WITH_VALUES = 16

_Marks = dict[str, dict[str, Hashable]]
"""For each part of the state, the fingerprint of each leaf."""


@dataclass
class _Gap:
    name: str
    """After what it comes."""
    marks: _Marks
    held: dict[str, Any] | None
    """A copy of the state at its beginning, if the run may have been through it."""
    read_position: bool = False


@dataclass
class ScriptEdits:
    """Every process must make the same calls, `note_read` and `note_tracked` aside.

    A record has a gap's `name`, the `fit` that followed, the parts that it `changed`, and digests
    of the `values` that it left. Those show up a line that set a value to what it already was.
    """

    learner: Learner
    script: ScriptState
    state: RunState
    group: Group
    enabled: bool
    fits: list[str] = field(default_factory=list)
    """The name of each plan that the run has begun."""
    _unsaved: set[str] = field(default_factory=set)
    """What the last gap changed, if a launch that skips what is done might never come to it."""
    _read: bool = False
    _ignoring_reads: bool = False
    _records: list[dict[str, Any]] = field(default_factory=list)
    _restored: list[dict[str, Any]] = field(default_factory=list)
    _restored_at: int | None = None
    _reload: Callable[[], State] | None = None
    _seen: Counter[str] = field(default_factory=Counter)
    _open: _Gap | None = None
    _has_edited: bool = False
    _paused_with: _Marks | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"fits": list(self.fits), "gaps": list(self._records)}

    def load(
        self, launch: dict[str, Any], reload: Callable[[], State] | None, *, own: bool
    ) -> None:
        """`reload` reads the learner's present state again, which spares a copy in memory.

        What another run's script did before its first `fit` is not what this one's does.
        """
        self.fits, self._reload = launch.get("fits", []), reload
        records = launch.get("gaps", [])
        self._restored = [each for each in records if own or not each["name"].startswith(_START)]
        self._records, self._restored_at = list(self._restored), self.state.step

    def begin(self, after: str = _START) -> None:
        if not self.enabled:
            return
        self._seen[after] += 1
        name = f"{after} {self._seen[after]}"
        if self.state.step != self._restored_at:
            self._restored = []
        parts, held = self._parts(), None
        if any(each["name"] == name for each in self._restored):
            spared = ("inventory", *(_LEARNERS if self._reload else ()))
            held = _copied({key: part for key, part in parts.items() if key not in spared})
            held["inventory"] = self.script.inventory.rollback_point(_copied)
        self._open = _Gap(name, _marks(parts), held)

    def note_read(self) -> None:
        """The script has read the run's step or epoch."""
        if self._open is not None and not self._ignoring_reads:
            self._open.read_position = True

    @contextmanager
    def ignoring_reads(self) -> Iterator[None]:
        """Around Treadle's own code, where that reads the position as a script would."""
        before, self._ignoring_reads = self._ignoring_reads, True
        try:
            yield
        finally:
            self._ignoring_reads = before

    def note_tracked(self, name: str) -> None:
        if (gap := self._open) is not None:
            part = {f"tracked {name}": self.script.tracked_states()[name]}
            gap.marks = _marks(part) | gap.marks
            gap.held = gap.held and _copied(part) | gap.held

    def before_training(self, plan: str | None) -> None:
        """The script has had its last say."""
        self.script.share_generators()
        self.end(plan)
        self.script.inventory.begin_training()

    def end(self, fit: str | None = None) -> None:
        """Before training or a save. `fit` is the name of the plan that follows."""
        if (gap := self._open) is not None:
            marks, changed = self._undo(gap, fit)
            self._open = None
            self._record(gap.name, fit, marks, changed)
            self._unsaved = changed if self._read and not gap.name.startswith(_START) else set()
            self._has_edited |= bool(changed)
            if changed.intersection(_LEARNERS):
                self._reload = None
        if fit is not None and fit not in self.fits:
            self.fits.append(fit)

    @contextmanager
    def split_by_save(self) -> Iterator[None]:
        """A save in the middle of a gap makes it two, since it holds only the first half."""
        gap = self._open
        self.end()
        yield
        if gap is not None:
            self.begin(f"{gap.name.partition(', then')[0]}, then a save")

    def note_pause(self) -> None:
        """A plan has paused. No gap begins, since a later launch would not come to it."""
        self._paused_with = _marks(self._parts())

    def take_edited(self) -> bool:
        """Whether the script has changed the state outside the work, since the last call."""
        before, self._paused_with = self._paused_with, None
        edited, self._has_edited = self._has_edited, False
        edited = edited or (before is not None and before != _marks(self._parts()))
        return any(self.group.gather(edited))

    def take_unsaved(self) -> set[str]:
        unsaved, self._unsaved = self._unsaved, set()
        return unsaved

    def undo_repeated(self) -> None:
        """Before the state is evaluated, though the gap goes on."""
        self.script.share_generators()
        if self._open is not None and self._open.held is not None:
            self._undo(self._open, None)

    def _record(self, name: str, fit: str | None, marks: _Marks, changed: set[str]) -> None:
        earlier = [each for each in self._records if (each["name"], each["fit"]) == (name, fit)]
        first = not any(each["name"] == name for each in self._records)
        with_values = (first or changed) and len(self._records) < _MOST_WITH_VALUES
        if not (changed or with_values):
            return
        leaves = ((part, *leaf) for part, own in marks.items() for leaf in own.items())
        values = b"".join(sorted({*map(_digest, leaves)})) if with_values else b""
        parts = sorted(changed.union(*(each["changed"] for each in earlier)))
        self._records = [each for each in self._records if each not in earlier]
        self._records.append({"name": name, "fit": fit, "changed": parts, "values": values})

    def _undo(self, gap: _Gap, fit: str | None) -> tuple[_Marks, set[str]]:
        """Undo second effects. It gives the gap's last marks, and the parts whose change stands."""
        marks = _marks(parts := self._parts())
        moved = (part for part, own in marks.items() if gap.marks.get(part, own) != own)
        mine = {part: self._is_repeated(gap, fit, part, marks[part]) for part in moved}
        everyone = self.group.gather((mine, gap.read_position))
        read = any(own for _, own in everyone)
        self._read = self._read or read
        repeated = [(part, each[read]) for own, _ in everyone for part, each in own.items()]
        undone = {part for part, again in repeated if again and gap.held is not None}
        self._put_back(parts, gap.held or {}, undone)
        return marks, {part for part, _ in repeated} - undone

    def _is_repeated(
        self, gap: _Gap, fit: str | None, part: str, now: Mapping[str, Hashable]
    ) -> tuple[bool, bool]:
        """Whether a part's change is a second one: if the run's position was not read, and if so.

        A script that reads it may skip what is done, so that a gap's name stands for another gap.
        """
        before = gap.marks.get(part, {})
        moved = [_digest((part, key, mark)) for key, mark in now.items() if before.get(key) != mark]

        def lands_as(record: Mapping[str, Any]) -> bool:
            return bool(record["values"]) and all(each in record["values"] for each in moved)

        named = [each for each in self._restored if each["name"] == gap.name]
        by_name = any(part in each["changed"] or lands_as(each) for each in named)
        followed = (each for each in self._restored if fit is not None and each["fit"] == fit)
        by_fit = any(part in each["changed"] or lands_as(each) for each in followed)
        # With no fit after the one that followed, this is that gap, before a longer fit or a save.
        last = [each for each in named if fit is None or each["fit"] in (None, *self.fits[-1:])]
        later = not gap.name.startswith(_START)
        longer = any(lands_as(each) or (later and part in each["changed"]) for each in last)
        return by_name, by_fit or longer

    def _put_back(self, parts: dict[str, Any], held: dict[str, Any], names: set[str]) -> None:
        if names.intersection(_LEARNERS):
            if self._reload is None:
                earlier = _copied({name: held[name] for name in _LEARNERS})
            else:
                stored = self._reload()
                earlier = {"weights": stored.weights, "learner": stored.rest}
            back = (earlier[name] if name in names else _copied(parts[name]) for name in _LEARNERS)
            self.learner.restore(State(*back), self.learner.settings())
        if "inventory" in names:
            held["inventory"]()
        for name in names & held.keys():
            if name.startswith("tracked "):
                self.script.load_tracked(name.removeprefix("tracked "), _copied(held[name]))

    def _parts(self) -> dict[str, Any]:
        state = self.learner.snapshot()
        return {
            "weights": dict(state.weights),
            "learner": state.rest,
            "inventory": self.script.inventory.changes(),
            **{f"tracked {name}": each for name, each in self.script.tracked_states().items()},
        }


def _marks(parts: dict[str, Any]) -> _Marks:
    return {name: dict(_leaves(part, "", 6)) for name, part in parts.items()}


def _leaves(tree: Any, path: str, depth: int) -> Iterator[tuple[str, Hashable]]:
    branches = isinstance(tree, dict) or (
        isinstance(tree, list) and tree and not isinstance(tree[0], SCALARS)
    )
    if not (branches and depth):
        yield path, fingerprint(tree, whole=True)
        return
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _leaves(item, f"{path}/{key}", depth - 1)


def _digest(leaf: object) -> bytes:
    return zlib.crc32(ascii(leaf).encode()).to_bytes(4)


def _copied(tree: Any) -> Any:
    """Array by array, so that a device never holds two of each."""
    return map_leaves(lambda leaf: to_host(hold(leaf)), tree)
