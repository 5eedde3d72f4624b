"""What a script does to the state between pieces of work, which must count once.

A resumed script runs from its top, so `lr *= 0.1` between two fits would meet a state that has it.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from treadle.core.fingerprints import fingerprint
from treadle.engine.script_state import ScriptState
from treadle.group import Group
from treadle.learner import Learner, State
from treadle.metrics.values import hold, to_host
from treadle.progress import Progress
from treadle.trees import map_leaves

_START = "start"


@dataclass
class _Gap:
    name: str
    """After what it comes."""
    marks: dict[str, Hashable]
    held: dict[str, Any] | None
    """A copy of the state at its beginning, if the run may have been through it."""
    read_position: bool = False


@dataclass
class Gaps:
    """Every process must make the same calls, `note_read` and `note_tracked` aside."""

    learner: Learner
    script: ScriptState
    progress: Progress
    group: Group
    enabled: bool
    fits: list[str] = field(default_factory=list)
    """The limits of each `fit` that the run has begun."""
    _records: list[dict[str, Any]] = field(default_factory=list)
    _restored: list[dict[str, Any]] = field(default_factory=list)
    _restored_at: int | None = None
    _seen: Counter[str] = field(default_factory=Counter)
    _open: _Gap | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"fits": list(self.fits), "gaps": list(self._records)}

    def load(self, state: dict[str, Any], *, own: bool) -> None:
        """What another run's script did before its first `fit` is not what this one's does."""
        self.fits = state.get("fits", [])
        records = state.get("gaps", [])
        self._restored = [each for each in records if own or not each["name"].startswith(_START)]
        self._records, self._restored_at = list(self._restored), self.progress.step

    def begin(self, after: str = _START) -> None:
        if not self.enabled:
            return
        self._seen[after] += 1
        name = f"{after} {self._seen[after]}"
        if self.progress.step != self._restored_at:
            self._restored = []
        parts, known = self._parts(), [each["name"] for each in self._restored]
        wanted = name in known or (known and after == _START)
        held = _copied(parts | {"inventory": self.script.inventory.state()}) if wanted else None
        self._open = _Gap(name, _marks(parts), held)

    def note_read(self) -> None:
        if self._open is not None:
            self._open.read_position = True

    def note_tracked(self, name: str) -> None:
        if (gap := self._open) is not None:
            part = {f"tracked {name}": self.script.tracked.states()[name]}
            gap.marks = _marks(part) | gap.marks
            gap.held = gap.held and _copied(part) | gap.held

    def end(self, fit: str | None = None) -> str | None:
        """Before training or a save. `fit` names the limits of a `fit`. It gives the gap's name."""
        if fit is not None and fit not in self.fits:
            self.fits.append(fit)
        if (gap := self._open) is None:
            return None
        changed, undone = self._undo(gap, fit)
        self._open = None
        if fresh := sorted(changed - undone):
            same = [
                each for each in self._records if each["name"] == gap.name and each["fit"] == fit
            ]
            self._records = [each for each in self._records if each not in same]
            parts = sorted({*fresh, *(part for each in same for part in each["changed"])})
            self._records.append({"name": gap.name, "fit": fit, "changed": parts})
        return gap.name

    def settle(self) -> None:
        """Before the state is evaluated, though the gap goes on."""
        if self._open is not None and self._open.held is not None:
            self._undo(self._open, None)

    def _undo(self, gap: _Gap, fit: str | None) -> tuple[set[str], set[str]]:
        """The parts that the gap has changed, and those among them that it had changed before."""
        marks = _marks(parts := self._parts())
        mine = {name for name, mark in marks.items() if gap.marks.get(name, mark) != mark}
        everyone = self.group.gather((mine, gap.read_position))
        changed = {name for names, _ in everyone for name in names}
        # A script that asks where the run stands skips what is done, so its gaps are known only
        # by the fit that follows them.
        if any(read for _, read in everyone):
            earlier = [each for each in self._restored if fit is not None and each["fit"] == fit]
        else:
            earlier = [each for each in self._restored if each["name"] == gap.name]
        held = gap.held or {}
        undone = changed & held.keys() & {part for each in earlier for part in each["changed"]}
        back = parts | _copied({name: held[name] for name in undone})
        if undone & {"weights", "learner"}:
            state = State(back["weights"], _copied(back["learner"]))
            self.learner.restore(state, self.learner.settings())
        if "inventory" in undone:
            self.script.inventory.load(back["inventory"])
        for name in undone:
            if name.startswith("tracked "):
                self.script.tracked.put(name.removeprefix("tracked "), back[name])
        return changed, undone

    def _parts(self) -> dict[str, Any]:
        state = self.learner.snapshot()
        return {
            "weights": dict(state.weights),
            "learner": state.rest,
            "inventory": self.script.inventory.changes(),
            **{f"tracked {name}": each for name, each in self.script.tracked.states().items()},
        }


def _marks(parts: dict[str, Any]) -> dict[str, Hashable]:
    return {name: fingerprint(part, whole=True) for name, part in parts.items()}


def _copied(tree: Any) -> Any:
    """Array by array, so that a device never holds two of each."""
    return map_leaves(lambda leaf: to_host(hold(leaf)), tree)
