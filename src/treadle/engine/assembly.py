"""Connecting the small objects behind a `Run`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from treadle.core.distributed import Group
from treadle.core.seeds import Seeds
from treadle.core.signals import Requests
from treadle.data.source import DataIterator, ReadContext, Source
from treadle.engine.best_weights import BestWeights
from treadle.engine.checkpointer import Saver
from treadle.engine.contents import Contents, Part
from treadle.engine.description import DATA, TRAINING, Description, check_same_everywhere
from treadle.engine.engine import Executor
from treadle.engine.events import BUILT_IN, Events
from treadle.engine.fit_memory import FitMemory
from treadle.engine.fitting.endless import no_epochs
from treadle.engine.gaps import Gaps
from treadle.engine.loop import Loop
from treadle.engine.recorder import Ledger, Row
from treadle.engine.reporting import Reporter
from treadle.engine.script_state import ScriptState
from treadle.engine.session import Stint
from treadle.engine.settings import Allowed
from treadle.engine.state import Progress
from treadle.engine.tracking import Tracked
from treadle.engine.validation import Validator
from treadle.errors import UsageError
from treadle.learners.protocol import Learner, Setup
from treadle.sinks.sink import Sinks
from treadle.storage.checkpoint.encoding import check_storable
from treadle.storage.rundir.directory import RunDirectory
from treadle.storage.rundir.writer import CheckpointWriter


def assemble(
    run: Any,
    *,
    learner: Learner,
    train: Source,
    valid: dict[str, Source],
    directory: RunDirectory | None,
    seed: int,
    exact: bool,
    steps_per_epoch: int | None,
    sinks: Sinks,
    group: Group,
    config: dict[str, Any],
    allowed: Allowed,
) -> Executor:
    """The executor of a run at step 0. `run` is only handed to users' functions."""
    seeds = Seeds(seed)
    progress, requests = Progress(steps_per_epoch=steps_per_epoch), Requests(group)
    split = 1 if exact else group.size
    reading = ReadContext(seeds, True, group.rank, group.size, split, sinks.note, learner.sharded)
    storable = None if directory is None else check_storable

    def script_intervenes() -> bool:
        return bool(events.handlers()) or len(gaps.fits) > progress.restarts + 1

    reading = replace(
        reading,
        check_storable=storable,
        may_change=allowed(DATA),
        script_intervenes=script_intervenes,
    )
    reading = replace(reading, steps_done=lambda: progress.step)
    _check_data(train, reading, exact=exact)
    check_same_everywhere({"seed": seed, "exact": exact, **learner.settings()}, group)
    learner.join(Setup(group, exact, tuple(valid), sinks.note))
    if train.endless and not steps_per_epoch and any(at < 0 for at in learner.schedule([1])):
        raise no_epochs("the per_epoch scheduler would never step", "drop per_epoch")

    def seed_handlers(name: str, count: int) -> None:
        # A user's own event belongs to whatever emits it, and launches are no part of the result.
        if name in BUILT_IN:
            seeds.apply(f"event/{name}", 0 if name in ("start", "end") else count)

    @contextmanager
    def hear_handlers(name: str) -> Iterator[None]:
        try:
            with validator.handling() if name == "validation" else ledger.handling(name):
                yield
        except BaseException:
            # Whatever emits a user's own event may well catch its errors.
            if name in BUILT_IN:
                progress.half_done = f"a handler of the event {name!r} raised an error"
            raise

    def publish(rows: Sequence[tuple[str, Row]]) -> None:
        if directory is not None and group.rank == 0:
            directory.append(row for kind, row in rows if kind != "epoch")
        for kind, row in rows:
            (sinks.epoch if kind == "epoch" else sinks.write)(row)

    feed = DataIterator(train, reading)
    events = Events(run, seed_handlers, hear_handlers)
    ledger = Ledger(group, progress, publish)
    checking = replace(reading, seeds=seeds.child("validation"), training=False)
    tracked, sources = Tracked(group, allowed), {TRAINING: train, **valid}
    script = ScriptState(learner, sources, events.handlers, tracked, group)
    validator = Validator(learner, valid, checking, group, progress, events, ledger, script)
    memory = FitMemory(lambda: requests.stop)
    parts: dict[str, Part] = {
        "progress": progress,
        "events": events,
        "metrics": ledger,
        "validation": validator,
        "fit": memory,
        "tracked": tracked,
        "inventory": script,
    }
    description = Description(exact, feed, learner, sources, checking, config, group, progress)
    gaps = Gaps(learner, script, progress, group, enabled=directory is not None)
    contents = Contents(learner, parts, progress, memory, description, script, gaps)
    saver = Saver(directory, contents, group, CheckpointWriter(directory, group))
    best = BestWeights(directory, learner, memory, saver, group.rank == 0)
    reporter = Reporter(directory, progress, memory, description, events, group)
    loop = Loop(learner, feed, progress, events, ledger, requests, group, script)
    stint = Stint(
        directory, group, learner, feed, progress, saver, reporter, ledger, requests, sinks
    )
    return Executor(run, stint, loop, validator, saver, best, reporter, ledger, events, requests)


def _check_data(train: Source, reading: ReadContext, *, exact: bool) -> None:
    if exact and reading.processes > 1 and train.micro_batching() is None:
        raise UsageError(
            "exact=True on several processes needs micro-batches that do not depend on their "
            "number. Give the training data a micro_batch_size, the same at every launch."
        )
    # Counting the first epoch's steps shows settings that leave none.
    train.steps_until(Progress().position, 1, reading)
