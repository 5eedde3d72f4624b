"""`Run`, the front door."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from treadle.callbacks.dry_run import Rehearsal
from treadle.core import frameworks
from treadle.core.arguments import flag, optional_whole_number, whole_number
from treadle.core.seeds import script_seed
from treadle.core.signals import PAUSE, STOP
from treadle.data.source import as_source
from treadle.data.workers import steps_done
from treadle.engine.assembly import assemble
from treadle.engine.best import Goal
from treadle.engine.evaluation import check_set_name
from treadle.engine.events import BUILT_IN, Filter, check_name
from treadle.engine.fitting.cadence import EACH_EPOCH, FIVE_MINUTES, Cadence
from treadle.engine.fitting.fit import fit
from treadle.engine.fitting.options import Fitted, read_options
from treadle.engine.restoring import Restorer
from treadle.engine.settings import Allowed, read_config
from treadle.engine.starting import Weights
from treadle.engine.validation import validation_sets
from treadle.engine.workloads import (
    Checkpoint,
    Saved,
    Train,
    Trained,
    Validate,
    Validated,
    Workload,
)
from treadle.errors import UsageError
from treadle.learners.function import as_learner
from treadle.learners.protocol import Learner
from treadle.learners.tracing import refuse_if_tracing
from treadle.metrics.values import MetricValues
from treadle.sinks.console import Console
from treadle.sinks.sink import Sinks, checked_sinks
from treadle.storage.fs.locations import Location, as_location
from treadle.storage.rundir.directory import RunDirectory
from treadle.storage.rundir.retention import STORED, Keep, Stored, as_keep

T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., object])


class Run:
    """A learner, its data and where they are stored.

    Making one restores it: from the newest sound checkpoint in `directory`, else from
    `start_from`, else not at all. `valid` is one data source or a dict of named ones. `directory`
    and `start_from` are paths, or fsspec addresses such as `s3://bucket/run`.

    `seed` is by default the stored run's, else the last one that the script gave to `treadle.seed`,
    PyTorch or Keras, else 0. `exact` gives the same bits on any number of processes. `keep` says
    which checkpoints stay: a `Keep`, a number of the newest, or None for all. By default it is the
    stored run's, else `Keep()`. `sinks` lists where progress goes: by default the console.

    A launch that is not the program that began the run is refused. `config` is a dict of your own
    settings, to be stored and compared too. `allow_changes` is True, or lists what may change.

    With `steps_per_epoch`, an epoch ends after that many steps, and the data goes on where it is.
    """

    def __init__(
        self,
        learner: Learner | Callable[[Any], Any],
        train: Any,
        valid: Any = None,
        *,
        directory: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        exact: bool = False,
        start_from: str | os.PathLike[str] | Weights | None = None,
        keep: Keep | int | Stored | None = STORED,
        sinks: Iterable[Any] | None = None,
        config: Mapping[str, Any] | None = None,
        allow_changes: bool | Sequence[str] = False,
        steps_per_epoch: int | None = None,
    ) -> None:
        self._learner = as_learner(learner)
        self._directory = None if directory is None else as_location("directory", directory)
        if (rehearsal := Rehearsal.ordered()) is not None:
            self._directory, sinks = rehearsal.directory, []
        policy = as_keep(keep)
        self._group = frameworks.group()
        allowed = Allowed(allow_changes)
        chosen = self._group.gather(script_seed())[0] if seed is None else seed
        listed = [Console()] if sinks is None else checked_sinks(sinks)
        stored = None if self._directory is None else RunDirectory(self._directory, policy)
        told = Sinks(listed if self.is_main else [], stored)
        self._executor = assemble(
            self,
            learner=self._learner,
            train=as_source(train, "train"),
            valid=validation_sets(valid),
            directory=stored,
            seed=whole_number("seed", chosen, least=0),
            exact=flag("exact", exact),
            steps_per_epoch=optional_whole_number("steps_per_epoch", steps_per_epoch),
            sinks=told,
            group=self._group,
            config=read_config(config),
            allowed=allowed,
        )
        self._executor.rehearsal = rehearsal
        self._progress = self._executor.loop.progress
        self._ledger = self._executor.ledger
        self._events = self._executor.events
        contents = self._executor.saver.contents
        self._script, self._gaps = contents.script, contents.gaps
        restorer = Restorer(stored, contents, self._group, told.note, allowed, seed is not None)
        self._script.share()
        with self._script.inventory.generators.activated(working=False):
            self._resumed = restorer.restore(start_from)
        contents.description.watch_streams(allowed, contents.validate_afresh)
        if self._resumed:
            self._executor.take_up()
        self._executor.autosave.first_step = self._progress.step
        self._script.stale = True
        self._gaps.begin()

    def __repr__(self) -> str:
        progress = self._progress
        return f"<Run at step {progress.step}, epoch {progress.epoch}, in {self._directory}>"

    @property
    def step(self) -> int:
        """Steps completed."""
        refuse_if_tracing("run.step")
        self._gaps.note_read()
        return self._progress.step if (done := steps_done.get()) is None else done

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        refuse_if_tracing("run.epoch")
        progress, length = self._progress, self._progress.steps_per_epoch
        ahead = self.step // length - progress.step // length if length else 0
        self._gaps.note_read()
        return progress.epoch + ahead

    @property
    def resumed(self) -> bool:
        """Whether this launch continued its own directory."""
        return self._resumed

    @property
    def restarts(self) -> int:
        """How many launches did."""
        return self._progress.restarts

    @property
    def is_main(self) -> bool:
        """True on one process."""
        return self._group.rank == 0

    @property
    def directory(self) -> Location | None:
        """Where the run is stored."""
        return self._directory

    @property
    def metrics(self) -> dict[str, Any]:
        """The latest value of every metric. Reading it may wait for the device."""
        refuse_if_tracing("run.metrics")
        self._ledger.refresh()
        return MetricValues(self._ledger.latest)

    @property
    def epoch_metrics(self) -> dict[str, Any]:
        """The last whole epoch's summary: the merge of its steps' built-in scalar metrics."""
        refuse_if_tracing("run.epoch_metrics")
        self._ledger.refresh()
        return MetricValues(self._ledger.last_epoch)

    @property
    def totals(self) -> dict[str, float]:
        """Sums over all launches: the steps' `loss`, their `samples`, and `seconds` of training."""
        refuse_if_tracing("run.totals")
        self._ledger.refresh()
        return MetricValues(self._ledger.totals)

    def track(self, name: str, obj: T) -> T:
        """Save `obj` with the run, restore it now if it was saved, and return it.

        It needs `state_dict()` and `load_state_dict(state)`, or is of Keras or Flax NNX.
        """
        self._script.tracked.add(name, obj)
        self._script.stale = True
        self._gaps.note_tracked(name)
        return obj

    def on(
        self,
        *events: str,
        every: int | None = None,
        once: int | None = None,
        after: int | None = None,
        before: int | None = None,
        when: Callable[["Run"], object] | None = None,
    ) -> Callable[[Handler], Handler]:
        """A decorator that calls a function of the run at these events, if all filters pass.

        Filters count steps for `step`, epochs for `epoch`, and occurrences otherwise, from 1.
        """
        for name in events or (None,):
            check_name(name)
        wanted = Filter(every, once, after, before)

        def register(handler: Handler) -> Handler:
            self._events.add(events, handler, wanted, when)
            self._script.stale = True
            return handler

        return register

    def off(self, handler: Callable[..., object]) -> None:
        """Remove a handler from all its events."""
        self._events.remove(handler)

    def emit(self, name: str) -> None:
        """Fire an event of your own."""
        check_name(name)
        if name in BUILT_IN:
            raise UsageError(f"The run fires {name!r} itself. Give your event another name.")
        self._executor.emit(name)

    def stop(self) -> None:
        """End the run after this step. Under `fit` it stays ended until `fit` gets other limits."""
        self._executor.requests.ask(STOP)

    def pause(self) -> None:
        """Save and return after this step. The next `fit` goes on."""
        self._executor.requests.ask(PAUSE)

    def samples(self, step: int) -> list[list[int]]:
        """The sample indices of any step, past or future, from 1: a list per micro-batch."""
        with self._script.inventory.generators.activated():
            return self._progress.samples(step, self._executor.loop.feed)

    def train(self, steps: int) -> Trained:
        """Do that many more steps."""
        return self._executor.train(Train(whole_number("steps", steps, least=0)))

    def validate(self, *names: str) -> Validated:
        """Validate on the named sets, or on all. Inside `best_weights` nothing is recorded."""
        return self._executor.validate(Validate(*names))

    def checkpoint(self, path: str | os.PathLike[str] | None = None) -> Saved:
        """Save in the run's directory, or at `path`. It is stored when this returns."""
        return self._executor.checkpoint(Checkpoint(path))

    def evaluate(self, data: Any, *, name: str = "test", fn: Any = None) -> dict[str, Any]:
        """Metrics and predictions on any data, named `<name>/...`. Touches no history.

        `fn` is called in place of the learner's own function.
        """
        source, name = as_source(data, "The data to evaluate"), check_set_name(name)
        self._executor.settle()
        with self._executor.aside(), self._learner.working():
            return self._executor.validator.evaluate(source, name, fn=fn)

    def best_weights(self) -> AbstractContextManager[None]:
        """The model holds the best checkpoint's weights inside the block, and its own after it."""
        return self._executor.best_weights()

    def averaged_weights(self) -> AbstractContextManager[None]:
        """The model holds the weights that are validated inside the block, and its own after it.

        They are the `ema` average with its buffers, or a schedule-free optimizer's evaluation
        point. With neither, the block changes nothing.
        """
        return self._executor.averaged_weights()

    def execute(self, workloads: Iterable[Workload]) -> None:
        """Do a list of workloads, or those of a generator, which is sent each one's reply."""
        self._executor.execute(workloads)

    def fit(
        self,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        min_lr: float | None = None,
        max_time: float | None = None,
        validate: Cadence | Mapping[str, Cadence | None] | None = EACH_EPOCH,
        checkpoint: Cadence | None = FIVE_MINUTES,
        best: Goal | None = None,
    ) -> Fitted:
        """Train until the first of the limits, validating and saving on the way and at the end.

        `epochs` and `steps` are totals for the run, so a finished run does nothing. `max_time` is
        seconds for this call, and pauses. A cadence of None turns that work off.
        """
        options = read_options(
            list(self._executor.validator.sets),
            keep=self._executor.saver.keep,
            epochs=epochs,
            steps=steps,
            min_lr=min_lr,
            max_time=max_time,
            validate=validate,
            checkpoint=checkpoint,
            best=best,
        )
        return fit(self._executor, options)
