"""Doing a stream of workloads."""

import inspect
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from treadle.best_weights import BestWeights
from treadle.data.source import Position
from treadle.description import check_same_everywhere
from treadle.errors import UsageError
from treadle.evaluation import Interrupted
from treadle.events import Events
from treadle.ledger import Ledger
from treadle.loop import Loop
from treadle.rehearsal.rehearsal import Rehearsal
from treadle.reporting import Reporter
from treadle.saving import Saver
from treadle.seeds import generators_kept
from treadle.steering import Steering
from treadle.stint import Stint
from treadle.stopping import Requests
from treadle.validation import Validator
from treadle.workloads import Checkpoint, Saved, Stop, Train, Trained, Validate, Validated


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
        self.loop.attend = self._attend

    def _attend(self) -> bool:
        self.saver.check()
        if self.rehearsal is not None:
            self.rehearsal.before_step(self.run)
        return self._steering.attend()

    def execute(self, workloads: Any, *, last_step: int | None = None, fit: bool = False) -> None:
        """With `fit`, a signal may cut a validation short: `fit` knows to redo it."""
        with closing(_as_generator(workloads)) as stream:
            try:
                with self._launch(last_step):
                    self._drive(stream, interruptible=fit)
                    if self.rehearsal is not None and self.loop.progress.step:
                        self.rehearsal.end(self.run)
                    self.stint.redoing.finish()
            finally:
                if not self.stint.active:
                    self.loop.feed.close()
                    self.saver.release_memory()

    def take_up(self) -> None:
        """Go on from the last launch, whose checkpoint has been restored."""
        self.saver.mark_saved()
        self.reporter.take_up()
        self.ledger.add_time("restarts", self.loop.progress.restarts)

    def check_data(self) -> None:
        """Refuse data that differs between the processes, which would hang or miscount."""
        loop, validator = self.loop, self.validator
        if loop.group.size > 1:
            settings = loop.feed.settings(loop.progress.position)
            for name, source in validator.sets.items():
                own = source._settings(Position(), validator.reading)
                settings |= {f"{key} of {name!r}": value for key, value in own.items()}
            check_same_everywhere(settings, loop.group)

    def train(self, workload: Train) -> Trained:
        with self._launch(self.loop.progress.step + (workload.steps or 0)):
            return self._train(workload)[0]

    def validate(self, workload: Validate) -> Validated:
        if self.borrowed:
            with self.aside():
                metrics = self.validator.measure(workload, lambda: False)
            return Validated(self.loop.progress.step, metrics)
        with self._working():
            return self._validate(workload, interruptible=False)

    def checkpoint(self, workload: Checkpoint) -> Saved:
        self._check_own_weights()
        with self._working():
            return self._checkpoint(workload)

    @contextmanager
    def best_weights(self) -> Iterator[None]:
        before = self.borrowed
        with self.loop.learner.holding(self.best.read()):
            self.borrowed = True
            try:
                yield
            finally:
                self.borrowed = before

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Around work that must leave no mark on training: not its time, nor its generators."""
        self.loop.record_logged()
        with self.ledger.aside(), generators_kept():
            yield

    def _drive(self, stream: Generator[Any, Any, Any], *, interruptible: bool) -> None:
        reply: Any = None
        while True:
            try:
                workload = stream.send(reply)
            except StopIteration:
                return
            match workload:
                case Train():
                    reply, complete = self._train(workload)
                    # A stream sees only whole workloads, so it acts as in an unbroken run.
                    if self.requests.leaving and not complete:
                        return
                case Validate():
                    try:
                        reply = self._validate(workload, interruptible=interruptible)
                    except Interrupted:
                        return
                case Checkpoint():
                    reply = self._checkpoint(workload)
                case Stop():
                    return
                case _:
                    raise UsageError(
                        f"{workload!r} is not a workload. Yield treadle.Train(steps), "
                        "Validate(), Checkpoint() or Stop()."
                    )

    @contextmanager
    def _launch(self, last_step: int | None) -> Iterator[None]:
        """Around work that may train, which has a `start` and an `end`."""
        self._check_own_weights()
        if self.stint.active:
            yield
            return
        with self.stint.working(last_step):
            self._trains_after_stop = 0
            self.reporter.outcome = "idle"
            self.saver.clean_up()
            with generators_kept():
                self.events.emit("start")
                self._catch_up()
            yield
            self._save_if_leaving()
            self.saver.wait()
            self._steering.finish()
            if self.requests.signal is None:
                with generators_kept():
                    self.events.emit("end")

    @contextmanager
    def _working(self) -> Iterator[None]:
        outermost = not self.stint.active
        with self.stint.working():
            yield
            if outermost:
                self._save_if_leaving()

    def _catch_up(self) -> None:
        """Do what was owed when a handler saved the checkpoint that this launch resumed."""
        self.events.pay()
        self.validator.decide()

    def _train(self, workload: Train) -> tuple[Trained, bool]:
        self._check_own_weights()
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

        with self.aside():
            return self.validator.validate(workload, interrupted)

    def _checkpoint(self, workload: Checkpoint) -> Saved:
        # A rehearsal writes nowhere but in its scratch directory.
        own = self.saver.target(None if self.rehearsal else workload.path)
        with self.aside():
            self.validator.record()
            self.ledger.publish()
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
        return saved

    def _save_if_leaving(self) -> None:
        self.requests.agree()
        if not self.requests.leaving:
            return
        step, stored = self.loop.progress.step, self.saver.directory is not None
        if stored and self.saver.unsaved():
            self._checkpoint(Checkpoint())
        self.saver.wait()
        why = "Paused" if self.requests.signal is None else "Interrupted"
        kept = "Run the same command to go on" if stored else "With no directory, nothing is saved"
        self.stint.sinks.note(f"{why} at step {step:,}. {kept}.")

    def _check_own_weights(self) -> None:
        if self.borrowed:
            raise UsageError(
                "Inside best_weights() a run can only evaluate. Leave the block first."
            )


def _as_generator(workloads: Any) -> Generator[Any, Any, Any]:
    if isinstance(workloads, Generator):
        return workloads
    if isinstance(workloads, Iterable):
        return (workload for workload in workloads)
    hint = (
        "Call it: execute(plan(run))" if inspect.isfunction(workloads) else "Write execute([...])"
    )
    raise UsageError(
        f"execute takes a generator or a list of workloads, not {workloads!r}. {hint}."
    )
