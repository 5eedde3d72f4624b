"""What a checkpoint holds: gathering it from a run, and putting it back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from treadle.engine.description import Description
from treadle.engine.fit_memory import FitMemory
from treadle.engine.gaps import Gaps
from treadle.engine.script_state import ScriptState
from treadle.engine.state import Progress
from treadle.learners.protocol import Learner, State
from treadle.storage.checkpoint.reader import StoredCheckpoint


class Part(Protocol):
    """Something with a field of its own in the manifest."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Contents:
    """`progress`, `memory` and `script` are among the `parts` too."""

    learner: Learner
    parts: Mapping[str, Part]
    progress: Progress
    memory: FitMemory
    description: Description
    script: ScriptState
    gaps: Gaps

    def mark(self) -> object:
        """A value that changes when the run moves."""
        validations = self.parts["events"].state_dict()["counts"].get("validation")
        return self.progress.step, self.progress.epochs_begun, validations, self.memory.state_dict()

    def gather(self, identity: str, history: Mapping[str, int]) -> tuple[dict[str, Any], State]:
        """The manifest's fields, and the learner's state. Their arrays are still live."""
        state = self.learner.snapshot()
        fields = {
            "id": identity,
            "step": self.progress.step,
            "epoch": self.progress.epoch,
            **history,
            "settings": self.description.settings(self.progress.position),
            "environment": self.description.environment(),
            "launch": self.description.state_dict() | self.gaps.state_dict(),
            **{name: part.state_dict() for name, part in self.parts.items()},
            "learner": state.rest,
        }
        return fields, state

    def learner_state(self, stored: StoredCheckpoint) -> State:
        lazily = self.learner.sharded
        return State(stored.read("weights", lazily=lazily), stored.read("learner", lazily=lazily))

    def load(self, stored: StoredCheckpoint) -> None:
        state = self.learner_state(stored)
        with stored.explain_errors():
            self.learner.restore(state, stored.read("settings")["learner"])
            for name, part in self.parts.items():
                part.load_state_dict(stored.read(name))

    def adopt_position(self) -> None:
        """Go on in data that is other than it was, or is cut otherwise."""
        progress, feed = self.progress, self.description.feed
        progress.move(feed.source.adapt_position(progress.position, feed.context), steps=0)
        # Endless data has no start of an epoch from which past steps could be found again.
        cursor = progress.position.cursor if feed.source.endless else None
        progress.origin = (progress.step, replace(progress.position, cursor=cursor))

    def validate_afresh(self, name: str) -> None:
        """What was measured on a validation set says nothing of the one that has replaced it."""
        self.memory.forget(name)
        if name in (self.parts["validation"].state_dict()["open"] or {}).get("names", ()):
            self.parts["validation"].load_state_dict({"open": None})
