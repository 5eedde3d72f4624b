"""One step: loading it, learning from it, and moving the run on."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from treadle.core import frameworks
from treadle.core.arguments import whole_number
from treadle.core.distributed import Group, advance
from treadle.core.inventory import Inventory
from treadle.core.progress import Stalled
from treadle.data.source import DataIterator, LoadedStep
from treadle.engine.state import RunState
from treadle.engine.step_metrics import PendingStep
from treadle.errors import StepError, UsageError, warn
from treadle.learners.protocol import Learner, Step, Update
from treadle.metrics.aggregation import LogCapture
from treadle.metrics.reducers import Sum

_MOST_SAMPLES_NAMED = 64
_MEMORY_SECONDS = 0.25


@dataclass
class Stepper:
    """It owns the training data, and alone moves the run's position."""

    state: RunState
    learner: Learner
    data: DataIterator
    inventory: Inventory
    group: Group
    _announced: bool = False
    _memory: dict[str, float] = field(default_factory=dict)
    _memory_read_at: float = -math.inf

    def step(self, on_load_error: Callable[[BaseException], None]) -> PendingStep:
        """The position moves only after the update, so a step that raises can be done again."""
        state, context = self.state, self.data.context
        started = time.perf_counter()
        self.inventory.roll_back_validation()  # A handler may have validated just now.
        try:
            loaded = self.inventory.load_data(lambda: self.data.next(state.position))
        except (Exception, Stalled) as error:
            on_load_error(error)
            raise
        times = {"time/data_seconds": time.perf_counter() - started}
        if not self._announced:
            self._announce(loaded)
        number, ends_epoch = state.step + 1, state.ends_epoch(loaded.after)
        if ends_epoch:
            self.data.close()
        sizes = [*map(len, loaded.indices)]
        own, fillers = context.own_and_fillers(loaded)
        count, size = len(sizes), sum(sizes)
        step = Step(number, own, count, size, ends_epoch, context.seeds, True, fillers, sizes)
        advance(self.group)
        state.inconsistent = "a step is under way or has raised an error"
        try:
            with LogCapture() as capture:
                updates = self.learner.step(step)
        except Stalled as error:
            if self.learner.undid_step and not self.inventory.steps_change_state():
                state.inconsistent = None
                on_load_error(error)
            raise
        except StepError as error:
            raise StepError(f"Step {number} failed on {_samples(loaded)}. {error}") from error
        except Exception as error:
            error.add_note(f"It was raised in step {number}, on {_samples(loaded)}.")
            raise
        state.advance(loaded.after)
        state.inconsistent = None
        samples = sum([micro_batch.samples for micro_batch in own])
        if not context.reports:
            samples, updates = 0, [replace(update, reports=()) for update in updates]
        logged = capture.release() if capture.logged else capture.logged
        if loaded.counts:
            logged = [*logged, *((name, Sum(count)) for name, count in loaded.counts.items())]
        times |= self._peak_memory(started)
        pending = PendingStep(number, state.epoch, ends_epoch, samples, updates, logged, times)
        pending.marks = frameworks.marks()
        return pending

    def skip(self) -> PendingStep:
        """The data and the schedule move on, and nothing else does."""
        state = self.state
        self.inventory.roll_back_validation()
        after = self.inventory.load_data(lambda: self.data.skip(state.position))
        number, ends_epoch = state.step + 1, state.ends_epoch(after)
        if ends_epoch:
            self.data.close()
        advance(self.group)
        state.inconsistent = "a step is under way or has raised an error"
        self.learner.skip(Step(number, (), 0, 0, ends_epoch, self.data.context.seeds))
        state.advance(after)
        state.inconsistent = None
        updates = [Update((), skipped=True)]
        return PendingStep(number, state.epoch, ends_epoch, 0, updates, [], {}, in_journal=True)

    def _peak_memory(self, now: float) -> dict[str, float]:
        """Asking the allocator would slow a small step down, so an answer serves for a while."""
        if now - self._memory_read_at >= _MEMORY_SECONDS:
            peak, self._memory_read_at = frameworks.peak_memory(), now
            self._memory = {} if peak is None else {"time/peak_device_bytes": peak}
        return self._memory

    def _announce(self, loaded: LoadedStep) -> None:
        self._announced, context = True, self.data.context
        context.note(f"Step {self.state.step + 1:,} has {self.data.describe(loaded)}.")
        idle = (context.data_ranks - len(loaded.indices)) * context.sharers
        if idle > 0 and context.rank == 0 and context.reports:
            warn(
                "idle-processes",
                f"{idle} of {context.processes} processes have no micro-batch and will idle. "
                "Make the micro-batches smaller, or put more of them in a step.",
            )

    def close(self) -> None:
        self.data.close()

    def samples(self, step: int) -> list[list[int]]:
        step, state = whole_number("The step, counted from 1,", step), self.state
        first, start = (state.step, state.position) if step > state.step else state.origin
        if step <= first:
            raise UsageError(
                f"Step {step} was made by the run that this one started from, with other "
                f"settings. Ask that run. This one knows the steps from {first + 1} on."
            )
        with self.inventory.generators.activated():
            return self.data.source.sample_indices(start, step - first - 1, self.data.context)

    def last_step(self, steps: int | None, epochs: int | None) -> int | None:
        """The step at which the first of these totals is reached, as far as that is known."""
        state, data, left = self.state, self.data, None
        if epochs is not None and (length := state.steps_per_epoch):
            left = max((epochs - state.epoch) * length - state.step % length, 0)
        elif epochs is not None:
            left = data.source.steps_until(state.position, epochs - state.epoch_shift, data.context)
        limits = (steps, None if left is None else state.step + left)
        return min((each for each in limits if each is not None), default=None)


def _samples(loaded: LoadedStep) -> str:
    indices = [int(index) for part in loaded.indices for index in part]
    more = len(indices) - _MOST_SAMPLES_NAMED
    tail = f" and {more} more, which run.samples(step) lists" if more > 0 else ""
    return f"the samples {indices[:_MOST_SAMPLES_NAMED]}{tail}"
