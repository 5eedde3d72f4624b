"""How far a run has come."""

from dataclasses import asdict, dataclass, field
from typing import Any

from treadle.core.arguments import whole_number
from treadle.data.source import DataIterator, Position
from treadle.errors import UsageError


@dataclass
class Progress:
    """Counters that a checkpoint holds."""

    step: int = 0
    position: Position = field(default_factory=Position)
    epochs_begun: int = 0
    restarts: int = 0
    origin: tuple[int, Position] = (0, Position())
    """The step and position from which the data has been cut as it is now."""
    steps_per_epoch: int | None = None
    """If given, an epoch ends at each multiple of it, and not where the data does."""
    epoch_shift: int = 0
    """The run's epochs, less the data's own."""
    half_done: str | None = None
    """Why the state may lie between two steps. It is not saved until a further step is made."""
    cut_short: list[int] | None = None
    """The `steps` and the last step of a `Train` in whose middle the run saved by itself."""

    @property
    def epoch(self) -> int:
        return self.position.epoch + self.epoch_shift

    @property
    def at_epoch_end(self) -> bool:
        length = self.steps_per_epoch
        return self.step > 0 and not (self.step % length if length else self.position.offset)

    def ends_epoch(self, after: Position) -> bool:
        """Whether the next step, which leads to `after`, is an epoch's last."""
        length = self.steps_per_epoch
        return (self.step + 1) % length == 0 if length else after.epoch != self.position.epoch

    def move(self, position: Position, *, steps: int) -> None:
        """Go to a position, by one step or by none."""
        if self.steps_per_epoch:
            ended = bool(steps) and self.ends_epoch(position)
            self.epoch_shift = self.epoch + ended - position.epoch
        self.step, self.position = self.step + steps, position

    def samples(self, step: int, data: DataIterator) -> list[list[int]]:
        step = whole_number("The step, counted from 1,", step)
        first, start = (self.step, self.position) if step > self.step else self.origin
        if step <= first:
            raise UsageError(
                f"Step {step} was made by the run that this one started from, with other "
                f"settings. Ask that run. This one knows the steps from {first + 1} on."
            )
        return data.source.sample_indices(start, step - first - 1, data.context)

    def last_step(self, epochs: int, data: DataIterator) -> int | None:
        """The step that will end that many epochs, if it is known."""
        if length := self.steps_per_epoch:
            return max((self.step // length + epochs - self.epoch) * length, self.step)
        steps = data.source.steps_until(self.position, epochs - self.epoch_shift, data.context)
        return None if steps is None else self.step + steps

    def epochs_entered(self, position: Position, step: int) -> int:
        """The epochs of which a run that stands there has made a step."""
        length = self.steps_per_epoch
        return -(-step // length) if length else position.epoch + bool(position.offset)

    def state_dict(self) -> dict[str, Any]:
        step, position = self.origin
        return {
            "step": self.step,
            "position": asdict(self.position),
            "epochs_begun": self.epochs_begun,
            "restarts": self.restarts,
            "origin": [step, position.epoch, position.offset],
            **({"epoch_shift": self.epoch_shift} if self.epoch_shift else {}),
            **({"origin_cursor": position.cursor} if position.cursor else {}),
            **({"cut_short": self.cut_short} if self.cut_short else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.position = Position(**state["position"])
        self.epochs_begun = state["epochs_begun"]
        self.restarts = state["restarts"]
        self.epoch_shift, self.cut_short = state.get("epoch_shift", 0), state.get("cut_short")
        step, epoch, offset = state["origin"]
        self.origin = (step, Position(epoch, offset, cursor=state.get("origin_cursor")))
