"""Doing workloads."""

import functools
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from treadle.callbacks.dry_run import Rehearsal
from treadle.callbacks.remote_control import Steering
from treadle.core.seeds import generators_kept
from treadle.core.signals import Requests
from treadle.data.loading import keeping_workers
from treadle.engine.autosave import Autosave
from treadle.engine.best_weights import BestWeights
from treadle.engine.checkpointer import Saver
from treadle.engine.driving import as_stream, drive
from treadle.engine.evaluation import Interrupted
from treadle.engine.events import Events
from treadle.engine.loop import Loop
from treadle.engine.recorder import Ledger
from treadle.engine.reporting import Reporter
from treadle.engine.session import Stint
from treadle.engine.validation import Validator
from treadle.engine.workloads import Checkpoint, Saved, Train, Trained, Validate, Validated
from treadle.errors import UsageError
from treadle.storage.fs.drivers import Unreachable


@dataclass
class Executor:
    """Gives each workload its reply, and saves and leaves when a pause or a signal asks."""

    run: Any
    stint: Stint
    loop: Loop
    validator: Validator
    saver: Saver
    best: BestWeights
    reporter: Reporter
    ledger: Ledger
    events: Events
    requests: Requests
    borrowed: bool = False
    """Whether the model holds weights other than the run's own."""
    rehearsal: Rehearsal | None = None
    _trains_after_stop: int = 0

    def __post_init__(self) -> None:
        validate = self.validate if self.validator.sets else None
        self._steering = Steering(
            self.saver.directory,
            self.loop.progress,
            self.loop.group,
            self.requests,
            validate,
            self.checkpoint,
        )
        self.autosave = Autosave(self.loop, self.saver, self._checkpoint)
        self.loop.attend, self.loop.failed_to_load = self._attend, self.autosave.on_the_way_out
        self.stint.when_cut_off, self.stint.when_signalled = self._cut_off, self._signalled

    def _cut_off(self, error: Unreachable) -> None:
        if not self.borrowed:
            self.autosave.when_cut_off(error)

    def _signalled(self) -> None:
        """A signal may come as a call ends, which in a store is much of a short call's time."""
        if not self.borrowed and self.autosave.can_save_alone():
            self.checkpoint(Checkpoint())

    def _attend(self) -> bool:
        self.saver.writer.check()
        if self.rehearsal is not None:
            self.rehearsal.before_step(self.run, self.loop.script.inventory)
        return self._steering.attend() | self.autosave.attend()

    def execute(self, workloads: Any, *, last_step: int | None = None, fit: bool = False) -> None:
        """With `fit`, a signal may cut a validation short: `fit` knows to redo it."""
        outermost = not self.stint.active
        with closing(as_stream(workloads)) as stream:
            try:
                # A plan of the script's own may change anything between two workloads.
                code = self.loop.script.inventory.user_code if fit else None
                with self._launch(last_step), keeping_workers(code):
                    drive(stream, functools.partial(self._do, interruptible=fit))
                    if self.rehearsal is not None and self.loop.progress.step:
                        self.rehearsal.end(self.run)
                    self.stint.redoing.finish()
            finally:
                if not self.stint.active:
                    self.loop.feed.close()
                    self.saver.release_memory()
                    if self.saver.directory is not None:
                        self.loop.script.inventory.record_final_settings()
        if outermost and not fit:
            self.saver.contents.gaps.begin("execute")

    def take_up(self) -> None:
        """Go on from the last launch, whose checkpoint has been restored."""
        self.saver.mark_saved()
        self.reporter.take_up()
        self.ledger.add_time("restarts", self.loop.progress.restarts)

    def train(self, workload: Train) -> Trained:
        last_step = self.loop.progress.step + (workload.steps or 0)
        with self._launch(last_step), keeping_workers(self.loop.script.inventory.user_code):
            return self._train(workload)[0]

    def validate(self, workload: Validate) -> Validated:
        if self.borrowed:
            with self.aside():
                metrics = self.validator.measure(workload, lambda: False)
            return Validated(self.loop.progress.step, metrics)
        self.settle()
        with self._working():
            return self._validate(workload, interruptible=False)

    def checkpoint(self, workload: Checkpoint) -> Saved:
        self.check_own_weights()
        gaps = self.saver.contents.gaps
        # A save in the middle of a gap makes it two, since it holds only the first half.
        interrupted = None if self.stint.active else gaps.end()
        with self._working(workload):
            saved = self._checkpoint(workload)
        if interrupted is not None:
            gaps.begin(f"{interrupted.partition(', then')[0]}, then a save")
        return saved

    def settle(self) -> None:
        """Before evaluating, undo what the script has done a second time."""
        if not (self.stint.active or self.borrowed):
            self.loop.script.share()
            self.saver.contents.gaps.settle()

    def emit(self, name: str) -> None:
        self.events.emit(name)
        # Several processes work only together, so there the row waits for the next work.
        if self.ledger.has_rows and not self.stint.active and self.loop.group.size == 1:
            with self.stint.working():
                self.ledger.publish()

    @contextmanager
    def best_weights(self) -> Iterator[None]:
        with self._swapped(self.loop.learner.holding(self.best.read())):
            yield

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        with self._swapped(nullcontext() if self.borrowed else self.loop.learner.averaged()):
            yield

    @contextmanager
    def _swapped(self, holding: AbstractContextManager[object]) -> Iterator[None]:
        before = self.borrowed
        with holding:
            self.borrowed = True
            try:
                yield
            finally:
                self.borrowed = before

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Around work that must leave no mark on training: not its time, nor its generators."""
        self.ledger.record_logged()
        generators = self.loop.script.inventory.generators
        with generators.activated(), self.ledger.aside(), generators_kept():
            yield

    def _do(self, workload: Train | Validate | Checkpoint, *, interruptible: bool) -> Any:
        """The reply, or None if a pause or a signal has cut the work short."""
        if isinstance(workload, Train):
            reply, complete = self._train(workload)
            return None if self.requests.leaving and not complete else reply
        if isinstance(workload, Checkpoint):
            return self._checkpoint(workload)
        try:
            return self._validate(workload, interruptible=interruptible)
        except Interrupted:
            return None

    @contextmanager
    def _launch(self, last_step: int | None) -> Iterator[None]:
        """Around work that may train, which has a `start` and an `end`."""
        self.check_own_weights()
        if self.stint.active:
            yield
            return
        contents = self.saver.contents
        contents.script.share()
        contents.gaps.end()
        contents.script.inventory.begin_training()
        with self.stint.working(last_step):
            self._trains_after_stop = 0
            self.reporter.outcome = "idle"
            self.saver.writer.clean_up()
            with generators_kept():
                self.events.emit("start")
                self._catch_up()
            yield
            self._save_if_leaving()
            self.saver.writer.wait()
            if self.saver.check_lost():
                self._checkpoint(Checkpoint())  # It saves elsewhere, and raises.
            self._steering.finish()
            if self.requests.signal is None:
                with generators_kept():
                    self.events.emit("end")
            self.ledger.publish()

    @contextmanager
    def _working(self, save: Checkpoint | None = None) -> Iterator[None]:
        outermost = not self.stint.active
        with self.stint.working(save=save):
            yield
            if outermost:
                self._save_if_leaving()

    def _catch_up(self) -> None:
        """Do what was owed when a handler saved the checkpoint that this launch resumed."""
        self.events.pay()
        self.ledger.publish()
        self.validator.decide()

    def _train(self, workload: Train) -> tuple[Trained, bool]:
        self.check_own_weights()
        self.requests.agree()
        if self.requests.stop:
            self._trains_after_stop += 1
            if self._trains_after_stop > 1:
                raise UsageError(
                    "The run was stopped, and the stream keeps asking to train. "
                    "Return when a reply has stop_requested."
                )
        with generators_kept():
            return self.loop.train(workload, self.run)

    def _validate(self, workload: Validate, *, interruptible: bool) -> Validated:
        def interrupted() -> bool:
            return interruptible and self.requests.poll() and self.requests.signal is not None

        def failed(error: Exception) -> None:
            # A plan of the user's own would not know to validate again.
            if interruptible:
                self.autosave.on_the_way_out(error)

        with self.aside():
            return self.validator.validate(workload, interrupted, failed)

    def _checkpoint(self, workload: Checkpoint) -> Saved:
        self.check_own_weights()
        if (why := self.loop.progress.half_done) is not None:
            raise UsageError(
                f"This Run cannot be saved now, because {why}, and may have left its work half "
                "done. Make a new Run, which goes back to the last checkpoint. To end a run from "
                "a handler, call run.stop()."
            )
        # A rehearsal writes nowhere but in its scratch directory.
        own = self.saver.writer.checked_path(None if self.rehearsal else workload.path)
        with self.aside():
            self.validator.record()
            self.ledger.before_save(
                None if own else self.events.counts["checkpoint"] + 1,
                calls_pending=self.events.has_pending_calls(),
            )
            self.stint.check_whole()
            self.requests.agree()
            number = self.events.count("checkpoint")
            status = self.reporter.status("running", saved=True)
            # A handler can expect the files to be there.
            wanted = any(each.passes(number) for each in self.events.filters("checkpoint"))
            wait = workload.wait or any(self.loop.group.gather(wanted))
            started = time.perf_counter()
            saved = self.saver.save(own, wait=wait, status=status)
            self.ledger.add_time("saving_seconds", time.perf_counter() - started)
            self.events.fire([("checkpoint", number)])
            self.ledger.publish()
        return saved

    def _save_if_leaving(self) -> None:
        self.requests.agree()
        if not self.requests.leaving:
            return
        step, stored = self.loop.progress.step, self.saver.directory is not None
        if stored and self.saver.unsaved():
            self._checkpoint(Checkpoint())
        self.saver.writer.wait()
        why = "Paused" if self.requests.signal is None else "Interrupted"
        kept = "Run the same command to go on" if stored else "With no directory, nothing is saved"
        self.stint.sinks.note(f"{why} at step {step:,}. {kept}.")

    def check_own_weights(self) -> None:
        if self.borrowed:
            raise UsageError(
                "Inside best_weights() or averaged_weights() a run can only evaluate. "
                "Leave the block first."
            )
