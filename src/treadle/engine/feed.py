"""The training data, as one run reads it."""

from collections.abc import Generator
from typing import Any

from treadle.core.arguments import whole_number
from treadle.data.source import Drawn, Position, Reading, Source
from treadle.engine.state import Progress
from treadle.errors import UsageError, counted


class Feed:
    """Hands out the step that follows the run's position, keeping the epoch's reader open."""

    def __init__(self, source: Source, reading: Reading, progress: Progress) -> None:
        self.source = source
        self.reading = reading
        self._progress = progress
        self._reader: Generator[Drawn] | None = None
        self._expected: Position | None = None

    def draw(self) -> Drawn:
        position = self._progress.position
        # After a failed step the reader is one ahead of the run.
        if self._reader is None or self._expected is not position:
            self.close()
            self._reader = self.source._read(position, self.reading)
        self._expected = None
        drawn = next(self._reader)
        self._expected = drawn.after
        if drawn.after.epoch != position.epoch or self._progress.ends_epoch(drawn.after):
            self.close()
        return drawn

    def close(self) -> None:
        if self._reader is not None:
            reader, self._reader = self._reader, None
            reader.close()

    def first_step_text(self, drawn: Drawn) -> str:
        processes = self.reading.processes
        samples = sum(len(indices) for indices in drawn.indices)
        unit = "ready-made batch" if self.source._batched else "sample"
        return (
            f"Step {self._progress.step + 1:,} has {counted(samples, unit)} in "
            f"{counted(len(drawn.indices), 'micro-batch')} on {counted(processes, 'process')}."
        )

    def samples(self, step: int) -> list[list[int]]:
        step = whole_number("The step, counted from 1,", step)
        first, start = self._progress.origin
        if step > self._progress.step:
            first, start = self._progress.step, self._progress.position
        if step <= first:
            raise UsageError(
                f"Step {step} was made by the run that this one started from, with other "
                f"settings. Ask that run. This one knows the steps from {first + 1} on."
            )
        return self.source._samples(start, step - first - 1, self.reading)

    def last_step(self, epochs: int) -> int | None:
        """The step that will end that many epochs, if it is known."""
        progress = self._progress
        if length := progress.steps_per_epoch:
            return max((progress.step // length + epochs - progress.epoch) * length, progress.step)
        steps = self.source._steps_until(
            progress.position, epochs - progress.epoch_shift, self.reading
        )
        return None if steps is None else progress.step + steps

    def epochs_entered(self, position: Position, step: int) -> int:
        """The epochs of which a run that stands there has made a step."""
        length = self._progress.steps_per_epoch
        return -(-step // length) if length else position.epoch + bool(position.offset)

    def settings(self, position: Position) -> dict[str, Any]:
        own = {"steps_per_epoch": self._progress.steps_per_epoch}
        return self.source._settings(position, self.reading) | own
