"""How far a run has come."""

from dataclasses import asdict, dataclass, field
from typing import Any

from treadle.data.source import Position


@dataclass
class Progress:
    """Counters that a checkpoint holds."""

    step: int = 0
    position: Position = field(default_factory=Position)
    epochs_begun: int = 0
    restarts: int = 0
    origin: tuple[int, Position] = (0, Position())
    """The step and position from which the data has been cut as it is now."""

    @property
    def epoch(self) -> int:
        return self.position.epoch

    @property
    def at_epoch_end(self) -> bool:
        return self.step > 0 and self.position.offset == 0

    def state_dict(self) -> dict[str, Any]:
        step, position = self.origin
        return {
            "step": self.step,
            "position": asdict(self.position),
            "epochs_begun": self.epochs_begun,
            "restarts": self.restarts,
            "origin": [step, position.epoch, position.offset],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.position = Position(**state["position"])
        self.epochs_begun = state["epochs_begun"]
        self.restarts = state["restarts"]
        step, epoch, offset = state["origin"]
        self.origin = (step, Position(epoch, offset))
