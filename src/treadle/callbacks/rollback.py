"""Going back after a loss spike, and skipping the steps at fault."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from treadle.core.arguments import whole_number
from treadle.diagnostics.spikes import PATIENCE, WINDOW, Alarm, SpikeDetector
from treadle.engine.callback import BuiltinCallback
from treadle.engine.engine import Engine
from treadle.engine.fit import Recovery, TrainTo
from treadle.engine.fit_state import FitState, Watch
from treadle.engine.workloads import Checkpoint, Workload
from treadle.errors import StepError, UsageError, counted
from treadle.storage.rundir.journal import LossShift, Skip, named_steps

# How many steps before the jump to skip, in turn, if no batch from the jump on is at fault.
_STEPS_BEFORE = (1, 2, 4, 8, 16)
_LOOK_BACK = 2 * WINDOW + _STEPS_BEFORE[-1]
_STEPS_FOR_TRIES = 1000


class Rollback(BuiltinCallback, Recovery):
    """For `fit(recover=)`: after a spike or a divergence, go back, skip the steps at fault, go on.

    A spike is a jump of the loss or of the gradient's norm, after which the loss stays high. What
    was skipped is in the run's journal, so a resume and a replay give the same bits.

    Args:
        tries: How many rollbacks there may be within 1,000 steps.
        most_skipped: How many steps in a row one rollback may skip.

    Example:
        run.fit(steps=100_000, recover=treadle.Rollback())
    """

    def __init__(self, *, tries: int = 8, most_skipped: int = 100) -> None:
        self.tries = whole_number("tries", tries)
        self.most_skipped = whole_number("most_skipped", most_skipped)
        self._engine: Engine | None = None
        self._state = FitState()

    def attach(self, engine: Engine | None, state: FitState) -> None:
        """For `Run.fit`, around which it holds."""
        self._engine, self._state = engine, state

    def on_start(self, run: Any) -> None:
        if self._engine is None:
            raise UsageError("Rollback is not for run.add. Write fit(..., recover=Rollback()).")

    def on_rows(self, run: Any, rows: Sequence[Mapping[str, Any]]) -> None:
        if (watch := self._state.watch) is None or self._engine is None:
            return
        detector, shifts = watch.detector, self._engine.journal.shifts
        for row in rows:
            if row["step"] in shifts and row["step"] > detector.step and not detector.alarm:
                detector.begin_again()
            detector.add(row)
        watch.needed = detector.step - _LOOK_BACK
        if detector.alarm is not None:
            self._engine.recorder.drop_failure()

    def begin(self, step: int) -> Generator[Workload, Any, None]:
        """What the script does outside a `fit` cannot be done again, so that is the limit."""
        state, engine = self._state, self._engine
        assert engine is not None
        engine.script.inventory.keep_origin()
        watch = state.watch = state.watch or Watch(SpikeDetector())
        if engine.edits.take_edited() or (watch.since is not None and watch.needed is None):
            state.watch_afresh(differs=True)
        if watch.since is None:
            watch.since, watch.needed = step, step
            yield Checkpoint(wait=False)

    def on_last_workload(self, run: Any) -> None:
        if (engine := self._engine) and engine.plan and not engine.plan.finished:
            engine.edits.note_pause()

    def is_alarmed(self, *, at_end: bool = False) -> bool:
        if (watch := self._state.watch) is None:
            return False
        if at_end:
            watch.detector.end()
            watch.needed = watch.needed if watch.detector.alarm else None
        return watch.detector.alarm is not None

    def repair(self, train_to: TrainTo) -> Generator[Workload, Any, None]:
        assert self._engine is not None
        assert self._state.watch is not None
        repair = _Repair(self, self._engine, self._state.watch, train_to)
        try:
            yield from repair.run()
        except _Interrupted:
            return  # Nothing was decided, so the same rows will raise the same alarm.


class _Interrupted(Exception):
    """The `fit` is to pause or end."""


class _Repair:
    """One alarm. Each guess is tried from the state before it, and only the answer is recorded."""

    def __init__(self, options: Rollback, engine: Engine, watch: Watch, train_to: TrainTo) -> None:
        assert watch.detector.alarm is not None
        self._options, self._engine, self._train_to = options, engine, train_to
        self._detector, self._alarm = watch.detector, Alarm(*watch.detector.alarm)
        self._earlier = [
            each
            for each in engine.journal.decisions
            if each.by == "rollback" and abs(each.step - self._alarm.first) < _STEPS_FOR_TRIES
        ]
        # By rows and decisions alone, and so the same whichever checkpoints happen to be there.
        alarms = [self._alarm.step, *(each.made for each in self._earlier)]
        latest = max(each for each in alarms if each <= self._alarm.step + _LOOK_BACK)
        limit = min(latest - _LOOK_BACK, self._alarm.first - 1)
        self._earliest = engine.oldest_to_go_back_to(max(watch.since or 0, limit)) + 1
        self._row: Mapping[str, Any] | None = None

    def run(self) -> Generator[Workload, Any, None]:
        engine, first = self._engine, max(self._alarm.first, self._earliest)
        engine.note(f"A spike at step {first:,}: {self._alarm.text}. Going back.")
        yield from self._go_to(first - 1)
        if len(self._earlier) >= self._options.tries:
            tries = counted(len(self._earlier), "rollback")
            raise self._giving_up(first, f"{tries} near it did not end the spikes")
        last_step = engine.last_step()
        most = first + self._options.most_skipped - 1
        most = most if last_step is None else min(most, last_step - 1)
        last = _first_that_holds(first, most, lambda last: self._is_mended_by(first, last))
        if last is not None:
            return self._decide(first, last)
        later_row = self._row
        # No batch suits these weights, so an earlier step may have spoilt them.
        starts = sorted({max(first - each, self._earliest) for each in _STEPS_BEFORE} - {first})
        for start in reversed(starts):
            yield from self._go_to(start - 1)
            if self._is_mended_by(start, first - 1):
                return self._decide(start, first - 1)
        yield from self._go_to(first - 1)
        if later_row is not None and self._detector.is_better_than_untrained(later_row):
            why = f"{self._alarm.text}, and earlier weights do no better on the data"
            engine.decide(LossShift(step=first, by="rollback", made=self._alarm.step, reason=why))
        elif last_step is not None and last_step - first < PATIENCE:
            self._decide(first, last_step)
        else:
            raise self._giving_up(first, f"skipping up to {most - first + 1} steps does not help")
        return None

    def _go_to(self, step: int) -> Generator[Workload, Any, None]:
        """Have the run at this step, with a checkpoint of it."""
        if self._engine.state.step > step:
            self._engine.go_back(step)
        if not (yield from self._train_to(step)):
            raise _Interrupted
        if self._engine.checkpointer.is_unsaved():
            yield Checkpoint()

    def _is_mended_by(self, first: int, last: int) -> bool:
        """Whether the step after these is a usual one, if they are skipped."""
        if (row := self._engine.try_step(self._skip(first, last))) is None:
            raise _Interrupted
        self._row = row or self._row
        return not row or self._detector.is_usual(row)

    def _skip(self, first: int, last: int) -> Skip:
        why = self._alarm.text
        return Skip(step=first, last=last, by="rollback", made=self._alarm.step, reason=why)

    def _decide(self, first: int, last: int) -> None:
        self._engine.decide(self._skip(first, last))

    def _giving_up(self, first: int, why: str) -> StepError:
        return StepError(
            f"Rollback gives up. At {named_steps(first, first)} {self._alarm.text}, and {why}. "
            f"The run is saved at step {first - 1:,}, before the spike. Look at the data with "
            f"run.samples({first}), or lower the rate with run.scale_lr(0.5) before fit. If the "
            f"rise is meant, end one fit at step {first - 1:,} and go on with another."
        )


def _first_that_holds(least: int, most: int, holds: Callable[[int], bool]) -> int | None:
    """In ever longer strides and then by halving, since each question costs a step."""
    failed, stride = least - 1, 1
    while failed < most:
        if holds(found := min(failed + stride, most)):
            while found - failed > 1:
                middle = (failed + found) // 2
                failed, found = (failed, middle) if holds(middle) else (middle, found)
            return found
        failed, stride = found, stride * 2 if found > least + 1 else 1
    return None
