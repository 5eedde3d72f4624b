"""What a checkpoint holds: gathering it from a run, and putting it back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from treadle.description import Description
from treadle.fit_memory import FitMemory
from treadle.learner import Learner, State
from treadle.progress import Progress
from treadle.storage import untrusted
from treadle.storage.checkpoint import StoredCheckpoint


class Part(Protocol):
    """Something with a field of its own in the manifest."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Contents:
    """`progress` and `memory` are among the `parts` too."""

    learner: Learner
    parts: Mapping[str, Part]
    progress: Progress
    memory: FitMemory
    description: Description

    def mark(self) -> object:
        """A value that changes when the run moves."""
        validations = self.parts["events"].state_dict()["counts"].get("validation")
        return self.progress.step, self.progress.epochs_begun, validations, self.memory.state_dict()

    def gather(self, identity: str, history_bytes: int) -> tuple[dict[str, Any], State]:
        """The manifest's fields, and the learner's state. Their arrays are still live."""
        state = self.learner.snapshot()
        fields = {
            "id": identity,
            "step": self.progress.step,
            "epoch": self.progress.epoch,
            "history_bytes": history_bytes,
            "settings": self.description.settings(self.progress.position),
            "environment": self.description.environment(),
            **{name: part.state_dict() for name, part in self.parts.items()},
            "learner": state.rest,
        }
        return fields, state

    def load(self, stored: StoredCheckpoint) -> None:
        lazily = self.learner.sharded
        state = State(stored.read("weights", lazily=lazily), stored.read("learner", lazily=lazily))
        with untrusted.understood(stored.path):
            self.learner.restore(state, stored.read("settings")["learner"])
            for name, part in self.parts.items():
                part.load_state_dict(stored.read(name))

    def carry_on(self, stored: StoredCheckpoint) -> None:
        """Load another run's checkpoint, whose data and goal may have been others."""
        self.load(stored)
        progress, feed = self.progress, self.description.feed
        if stored.read("settings")["data"] != self.description.settings(progress.position)["data"]:
            progress.position = feed.source._adopt(progress.position, feed.reading)
            progress.origin = (progress.step, replace(progress.position, cursor=None))
        self.memory.start_afresh()
        # A validation that was under way there may have been of other data.
        self.parts["validation"].load_state_dict({"open": None})
