"""The engine, which gives each workload its reply. `Engine._train` is the loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.core.distributed import explaining
from treadle.core.seeds import generators_kept
from treadle.core.signals import PAUSE, ROWS, STOP, TIME_UP
from treadle.core.waiting import calling
from treadle.data.loading import keeping_workers
from treadle.data.source import Source
from treadle.engine.checkpointer import Checkpointer
from treadle.engine.events import Events, Occurrence
from treadle.engine.exporting import export
from treadle.engine.journal import Journal
from treadle.engine.recorder import Recorder, Summary
from treadle.engine.restore import Restorer
from treadle.engine.script_edits import ScriptEdits
from treadle.engine.script_state import ScriptState
from treadle.engine.session import Session
from treadle.engine.state import Row, RunState
from treadle.engine.stepper import Stepper
from treadle.engine.validation import Interrupted, Validator
from treadle.engine.workloads import (
    Checkpoint,
    Plan,
    Saved,
    Stop,
    Train,
    Trained,
    Validate,
    Validated,
    Workloads,
    as_generator,
    next_workload,
)
from treadle.errors import UsageError, inconsistent_state
from treadle.learners.protocol import Learner, Work
from treadle.metrics.throughput import share_batches
from treadle.storage.fs.drivers import Unreachable
from treadle.storage.rundir.journal import Skip


@dataclass
class Engine:
    """Decides the order in which its parts act. Every process must make the same calls."""

    run: Any
    """It is only handed to users' functions."""
    state: RunState
    learner: Learner
    stepper: Stepper
    events: Events
    recorder: Recorder
    validator: Validator
    checkpointer: Checkpointer
    session: Session
    script: ScriptState
    edits: ScriptEdits
    journal: Journal
    restorer: Restorer

    def __post_init__(self) -> None:
        self.flags, self.writer = self.session.flags, self.session.writer
        self.group, self.inventory = self.session.group, self.script.inventory
        self.plan: Plan | None = None
        """The one that is being executed."""
        self._first_step = self.state.step
        self._training = self._weights_swapped = self._holds_best = False
        self._trains_after_stop = 0
        self._under_way: list[int] | None = None
        """The present `Train`, as `RunState.cut_short` has it."""

    # Training

    def execute(self, workloads: Any) -> None:
        """A stream sees only whole workloads, so it acts as in an unbroken run."""
        call = "fit" if isinstance(workloads, Plan) else "execute"
        with self._calling(call), self._executing(workloads) as stream:
            reply: Any = None
            while True:
                self.flags.agree()
                match workload := next_workload(stream, reply):
                    case Train():
                        reply = self._train(workload, whole=True)
                    case Validate():
                        reply = self._validate(workload, interruptible=isinstance(workloads, Plan))
                    case Checkpoint():
                        reply = self._checkpoint(workload)
                if isinstance(workload, Stop) or reply is None:
                    return

    def train(self, steps: int) -> Trained:
        with self._calling("train"), self._launch(self.state.step + steps):
            reply = self._train(Train(steps), whole=False)
            assert reply is not None
            return reply

    def _train(self, workload: Train, *, whole: bool) -> Trained | None:
        """With `whole`, there is no reply if a pause or a signal cuts the work short."""
        state, events, recorder, flags = self.state, self.events, self.recorder, self.flags
        journal, summary, complete = self.journal, Summary(), True
        with self._in_loop(workload, summary) as (last_step, deadline):
            while state.step < last_step:
                self.writer.check()
                events.notify("before_step")
                if flags.interrupted or not self._begin_step():
                    complete = False
                    break
                journal.settle_and_store()
                if skipped := journal.skips(state.step + 1):
                    step = self.stepper.skip()
                else:
                    step = self.stepper.step(on_load_error=self._save_on_error)
                journal.after_step()
                recorder.add(step)
                met = self._end_step(step.ends_epoch)
                if not skipped:
                    self.script.check_after_first_step()
                now = time.monotonic()
                recorder.flush_if_due(now, flags)
                if now >= deadline:
                    flags.ask(TIME_UP)
                (flags.agree if met else flags.poll)()
                journal.settle_and_store()
                if workload.when is not None and self._holds(workload, workload.when):
                    break
        flags.agree()
        flags.withdraw(TIME_UP)
        if whole and flags.leaving and not complete:
            return None
        return Trained(state.step, summary.compute(), summary.per_step, flags.stop)

    def _begin_step(self) -> bool:
        """Fire the events that come before a step, and say whether to make it."""
        state, events = self.state, self.events
        self.inventory.roll_back_validation()
        self.journal.before_step()
        if state.epochs_begun <= state.epoch:
            state.epochs_begun = state.epoch + 1
            if self._is_interrupted_by(("epoch_start", state.epochs_begun)):
                return False
        if events.has_handlers("before_step") and events.is_first("before_step", state.step + 1):
            return not self._is_interrupted_by(("before_step", state.step + 1))
        return True

    def _is_interrupted_by(self, occurrence: Occurrence) -> bool:
        met = self.events.fire_in_loop([occurrence])
        # Saving for a signal now would put what the handlers changed into the last step's
        # checkpoint, which may be the best. So the step is made first.
        return met and self.flags.agree() and self.flags.signal is None

    def _end_step(self, ends_epoch: bool) -> bool:
        """Fire the events that follow a step, and say whether the processes met for them."""
        state, events = self.state, self.events
        events.notify("step")
        if ends_epoch:
            return events.fire_in_loop([("step", state.step), ("epoch", state.epoch)])
        return events.has_handlers("step") and events.fire_in_loop([("step", state.step)])

    def _holds(self, workload: Train, when: Callable[[Any], bool]) -> bool:
        if workload.metrics and self.group.size > 1:
            self.recorder.sync()
        return bool(when(self.run))

    @contextmanager
    def _in_loop(self, workload: Train, summary: Summary) -> Iterator[tuple[float, float]]:
        """Around the loop. It gives the last step and the deadline."""
        self._check_can_work()
        if self.state.step == self._first_step:
            self.flags.ask_once(ROWS)  # Nothing is known yet of how long a step takes.
        self.flags.agree()
        self._trains_after_stop += self.flags.stop
        if self._trains_after_stop > 1:
            raise UsageError(
                "The run was stopped, and the stream keeps asking to train. "
                "Return when a reply has stop_requested."
            )
        if self._training:
            raise UsageError(
                "A handler cannot train. Use run.execute(plan) to decide what is next."
            )
        self.inventory.check_consistent()
        self.events.share_filters()
        deadline = time.monotonic() + (math.inf if workload.seconds is None else workload.seconds)
        self._training = True
        try:
            with generators_kept(), self.recorder.training(summary if workload.metrics else None):
                yield self._last_step(workload), deadline
        finally:
            self._training, self._under_way = False, None

    def _last_step(self, workload: Train) -> float:
        """A script that is launched again asks for the same steps, of which some have been made."""
        state, steps = self.state, workload.steps
        cut_short, state.cut_short = state.cut_short, None
        if steps is None:
            return math.inf if workload.until is None else workload.until
        anew = [steps, state.step + steps]
        self._under_way = cut_short if cut_short and cut_short[0] == steps else anew
        return self._under_way[1]

    # Deciding, and going back

    def ask(self, ask: Callable[[str], None]) -> None:
        """Have the script's call, which is told its place, reach the journal."""
        if self.session.active:
            ask("rows" if self.events.in_rows else "handler")
            if self.group.size == 1:
                self.journal.take_up_asked()
            return
        ask(self.journal.place)
        # Several processes work only together, so there it waits for the next work.
        if self.group.size == 1:
            self.journal.settle()
            if self.journal.is_unstored and not self._weights_swapped:
                with self._in_session():
                    pass

    def go_back(self, step: int) -> None:
        """Take up the newest checkpoint at or before a step, and drop all that came after it."""
        self.writer.wait()
        with self.session.interrupted():
            self._reload(step, dropping=True)

    def try_steps(self, last: int, skip: Skip | None = None) -> list[Row] | None:
        """From the saved present, go on through a step, without those to `skip`. Then undo it all.

        It gives the steps' rows, or None after a signal.
        """
        step = self.state.step
        self.writer.wait()
        self.state.on_trial = True
        try:
            with self.journal.trying(skip):
                reply = self._train(Train(until=last), whole=True)
        except BaseException:
            self.state.inconsistent = "a step that Rollback tried has raised an error"
            raise
        finally:
            self.state.on_trial = False
        self._reload(step, dropping=False)
        return None if reply is None else [*reply.per_step]

    def _reload(self, step: int, *, dropping: bool) -> None:
        self.stepper.close()
        self.journal.take_up_asked()
        self.flags.agree()
        self.flags.withdraw(STOP)  # A handler that asked for it will ask again.
        self._trains_after_stop = 0
        self.restorer.go_back(step, dropping=dropping)
        self.checkpointer.mark_saved()
        self._call_pending()

    def _call_pending(self) -> None:
        """What was pending when a handler saved the checkpoint that the run has taken up."""
        with generators_kept():
            self.events.call_pending()
            self.recorder.flush()
            self.validator.tell_learner()

    # Validating

    def validate(self, workload: Validate) -> Validated:
        with self._calling("validate", *workload.names):
            self._undo_repeated_edits()
            with nullcontext() if self._weights_swapped else self._working():
                reply = self._validate(workload, interruptible=False)
        assert reply is not None
        return reply

    def _validate(self, workload: Validate, *, interruptible: bool) -> Validated | None:
        """Only a plan knows to validate again, so only its validations may be given up."""
        self._check_can_work(any_weights=True)

        def is_interrupted() -> bool:
            return interruptible and self.flags.poll() and self.flags.signal is not None

        with suppress(Interrupted), self._aside():
            if self._weights_swapped:
                return Validated(self.state.step, self.validator.measure(workload))
            on_error = self._save_on_error if interruptible else None
            return self.validator.validate(workload, is_interrupted, on_error)
        return None

    def evaluate(self, source: Source, name: str, fn: Any) -> dict[str, Any]:
        self._check_can_work(any_weights=True)
        with self._calling("evaluate", name):
            self._undo_repeated_edits()
            with self._aside(), self.learner.working():
                return self.validator.evaluate(source, name, fn=fn)

    def export(self, path: Path, *, best: bool) -> None:
        best |= self._holds_best
        self._check_can_work(any_weights=best)
        with self._calling("export"):
            self._undo_repeated_edits()
            state = self.learner.snapshot()
            weights = self.checkpointer.best_weights() if best else state.weights
            export(path, weights, state.rest, self.group, self.session.sinks.note)

    def _undo_repeated_edits(self) -> None:
        if not (self.session.active or self._weights_swapped):
            self.edits.undo_repeated()

    @contextmanager
    def swapped_weights(self, *, best: bool) -> Iterator[None]:
        """The model holds the best weights, or else the averaged ones, inside the block."""
        before, held_best = self._weights_swapped, self._holds_best
        swap: AbstractContextManager[object]
        if best:
            swap = self.learner.holding(self.checkpointer.best_weights())
        else:
            swap = nullcontext() if before else self.learner.averaged()
        with swap:
            self._weights_swapped, self._holds_best = True, best or held_best
            try:
                yield
            finally:
                self._weights_swapped, self._holds_best = before, held_best

    # Saving

    def checkpoint(self, workload: Checkpoint) -> Saved:
        self._check_can_work()
        around = nullcontext() if self.session.active else self.edits.split_by_save()
        with self._calling("checkpoint"), around, self._working(workload):
            return self._checkpoint(workload)

    def _checkpoint(self, workload: Checkpoint, *, automatic: bool = False) -> Saved:
        self._check_can_work()
        if (why := self.state.inconsistent) is not None:
            raise UsageError(
                f"This Run cannot be saved now, because {why}, and may have left its work half "
                "done. Make a new Run, which goes back to the last checkpoint. To end a run from "
                "a handler, call run.stop()."
            )
        path, events = self.checkpointer.checked_path(workload.path), self.events
        if self.state.on_trial:
            return self.checkpointer.pretend(path)
        with self._aside():
            events.fire_before("checkpoint")
            self.validator.record_logged()
            number = self.state.event_counts["checkpoint"] + 1
            self.recorder.before_save(None if path else number, hold=events.has_pending_calls())
            self._check_consistent()
            self.flags.agree()
            self.journal.take_up_asked()
            events.count("checkpoint")
            # A handler can expect the files to be there.
            awaited = any(each.passes(number) for each in events.filters("checkpoint"))
            wait = workload.wait or any(self.group.gather(awaited))
            started = time.perf_counter()
            report = self.session.report_after_save()
            saved = self.checkpointer.save(
                path, wait=wait, automatic=automatic, after_commit=report
            )
            self.recorder.add_time("saving_seconds", time.perf_counter() - started)
            events.fire([("checkpoint", number)])
            self.recorder.flush()
        return saved

    def autosave(self, *, wait: bool) -> Saved:
        """Outside a plan, it must neither push out the script's saves nor shift its `Train`s."""
        self.state.cut_short = self._under_way
        try:
            return self._checkpoint(Checkpoint(wait=wait), automatic=self.plan is None)
        finally:
            self.state.cut_short = None

    def _save_if_leaving(self) -> None:
        self.flags.agree()
        if not self.flags.leaving:
            return
        stored = self.session.directory is not None
        if stored and self.checkpointer.is_unsaved():
            self._checkpoint(Checkpoint())
        self.writer.wait()
        why = "Paused" if self.flags.signal is None else "Interrupted"
        kept = "Run the same command to go on" if stored else "With no directory, nothing is saved"
        self.session.sinks.note(f"{why} at step {self.state.step:,}. {kept}.")

    def _save_on_error(self, error: BaseException) -> None:
        """For an error that has left the last step whole."""
        # After a refusal the script is corrected, and a checkpoint would hold it to what it was.
        if isinstance(error, UsageError | Interrupted):
            return
        step = self.state.step
        try:
            if self._can_save_alone() and not self.inventory.tracked_in_data():
                path = self.autosave(wait=True).path
                error.add_note(f"The last whole step, {step:,}, is saved in {path}.")
        except Exception as failure:
            error.add_note(f"Step {step:,} could not be saved on the way out: {failure}")

    def _save_on_outage(self, error: Unreachable) -> None:
        """Leave unsaved steps on the local disk, and then raise the error that says where."""
        if self._can_save_alone() and self.session.give_up_on_store(error):
            self.edits.end()
            try:
                self.autosave(wait=True)
            except Unreachable as left:
                raise left from None

    def _save_on_signal(self) -> None:
        if self._can_save_alone():
            self.checkpoint(Checkpoint())

    def _can_save_alone(self) -> bool:
        """Other processes would not take part. To replace a step's checkpoint would gain little."""
        state = self.state
        wanted = self.session.directory is not None and (self.plan is None or self.plan.saves)
        whole = not (state.inconsistent or state.pending_events or self._weights_swapped)
        whole = whole and not state.on_trial
        is_new = state.step not in (self._first_step, self.checkpointer.last_step)
        return wanted and whole and is_new and self.group.size == 1

    # Around the work, from the outside in

    def emit(self, name: str) -> None:
        self.events.emit(name)
        # Several processes work only together, so there the row waits for the next work.
        if self.recorder.has_rows and not self.session.active and self.group.size == 1:
            with self._in_session():
                self.recorder.flush()

    @contextmanager
    def _calling(self, method: str, *sets: str) -> Iterator[None]:
        """Around a public call. Only processes that make the same one can meet inside it."""
        on = f" on {', '.join(map(repr, sets))}" if sets else ""
        share_batches(reports=self.stepper.data.context.reports)
        with calling(method + on), explaining(self.group):
            try:
                self.events.notify("call")
                yield
            finally:
                self.events.notify("return")

    @contextmanager
    def _executing(self, workloads: Any) -> Iterator[Workloads]:
        plan = workloads if isinstance(workloads, Plan) else None
        outermost = not self.session.active
        try:
            # A stream of the script's own may change anything between two workloads.
            launch = self._following(plan) if plan else self._launch(None, known_code=False)
            with closing(as_generator(workloads)) as stream, launch:
                yield stream
                self.events.notify("last_workload")
        finally:
            if not self.session.active:
                self.stepper.close()
                self.checkpointer.release_memory()
                if self.session.directory is not None:
                    self.inventory.record_final_settings()
        if plan and plan.finished:
            if self.learner.finished() and plan.saves and self.session.directory is not None:
                self.checkpoint(Checkpoint())
            self.edits.begin(plan.name)
            self.journal.place = f"after {plan.name}"
        elif outermost and not plan:
            self.edits.begin("execute")

    @contextmanager
    def _following(self, plan: Plan) -> Iterator[None]:
        if self.session.active:
            raise UsageError("This run is already working. Call fit outside handlers and plans.")
        self._check_can_work()
        self.plan = plan
        self.script.mark_stale()
        try:
            with plan.executing(), self._launch(self.stepper.last_step(plan.steps, plan.epochs)):
                changed = self.edits.take_unsaved()
                # Saving other weights at a best's step would call for a copy of its checkpoint.
                is_best = self.state.step in self.checkpointer.protected and "weights" in changed
                if changed and not is_best and plan.saves and self.session.directory is not None:
                    self._checkpoint(Checkpoint(wait=False))
                yield
                if plan.finished:
                    self.session.outcome = "finished"
                else:
                    self.flags.ask(PAUSE)
        finally:
            self.plan = None

    @contextmanager
    def _launch(self, last_step: int | None, *, known_code: bool = True) -> Iterator[None]:
        """Around work that may train, which has a `start` and an `end`."""
        self._check_can_work()
        workers = keeping_workers(self._user_code if known_code else None)
        if self.session.active:
            with workers:
                yield
            return
        self.edits.before_training(self.plan.name if self.plan else None)
        with self._in_session(last_step), ExitStack() as stack:
            stack.callback(self.events.notify, "exit")
            self._trains_after_stop, self.session.outcome = 0, "idle"
            self.journal.place = ""
            self.writer.clean_up()
            with generators_kept():
                self.learner.begin(work := self._work(last_step))
                self.events.emit("start")
                # It waits for its own plan, since what the script does until then is undone.
                if not work.is_over or work.name == self.edits.fits[-1]:
                    self._call_pending()
            with workers:
                yield
            self._save_if_leaving()
            self.writer.wait()
            if self.checkpointer.is_directory_lost():
                self._checkpoint(Checkpoint())  # It saves elsewhere, and raises.
            if self.flags.signal is None:
                with generators_kept():
                    self.events.emit("end")
            else:
                self.events.notify("end")
            self.recorder.flush()

    def _work(self, last_step: int | None) -> Work:
        state, plan = self.state, self.plan
        sets = [name for name in self.validator.sets if plan is None or plan.validates(name)]

        def validates(step: int, epoch: int) -> list[str]:
            return [name for name in sets if plan is None or plan.validates(name, (step, epoch))]

        def stop() -> None:
            self.flags.ask(STOP)
            self.flags.agree()

        def steps_left() -> int | None:
            last = self.stepper.last_step(None, state.epoch + 1)
            return None if last is None else last - state.step

        return Work(
            name=plan.name if plan else None,
            is_over=plan is not None and plan.is_over(),
            epoch=lambda: state.epoch,
            epochs=plan.epochs if plan else None,
            endless=bool(self.stepper.data.source.endless and not state.steps_per_epoch),
            steps_left=steps_left,
            validation_sets=sets,
            validates=validates,
            stop=stop,
            seeds=self.stepper.data.context.seeds,
            is_saved=self.session.directory is not None,
            last_step=last_step if plan else None,
            may_change=lambda name, text: self.checkpointer.description.may_change(
                name, text, state.step
            ),
        )

    def _user_code(self) -> dict[str, Any]:
        return self.inventory.user_code() | ({"plan": self.plan} if self.plan else {})

    @contextmanager
    def _working(self, save: Checkpoint | None = None) -> Iterator[None]:
        """Around a validation or a save."""
        outermost = not self.session.active
        with self._in_session(save=save):
            yield
            if outermost:
                self._save_if_leaving()

    @contextmanager
    def _in_session(
        self, last_step: int | None = None, save: Checkpoint | None = None
    ) -> Iterator[None]:
        self._check_consistent()
        if self.session.active:
            yield
            return
        session = self.session.working(
            last_step, save, on_unreachable=self._save_on_outage, on_signal=self._save_on_signal
        )
        with self.inventory.generators.activated(), session:
            try:
                self.journal.take_up_asked()
                yield
                self.journal.take_up_asked()
                self.writer.wait()
            except BaseException:
                if self.group.size == 1 and not self.flags.forced:
                    with suppress(Exception):
                        self.recorder.flush()
                self.stepper.close()
                raise

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Around work that must leave no mark on training: not its time, nor its generators."""
        self.events.note_meeting()
        self.recorder.record_logged()
        with self.inventory.generators.activated(), self.recorder.aside(), generators_kept():
            yield

    def _check_can_work(self, *, any_weights: bool = False) -> None:
        self.events.check_outside_rows()
        if self._weights_swapped and not any_weights:
            raise UsageError(
                "Inside best_weights() or averaged_weights() a run can only evaluate. "
                "Leave the block first."
            )

    def _check_consistent(self) -> None:
        if self.flags.forced:
            raise inconsistent_state("a second Ctrl-C broke into its work")
        if self.recorder.lost_rows:
            raise inconsistent_state("a metric raised an error and its rows are missing")
