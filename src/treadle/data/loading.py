"""Loading planned steps: on the loop's thread, or ahead of it in workers."""

import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from treadle.core import frameworks
from treadle.core.generators import seeded_load
from treadle.core.mutations import DeepFingerprint, SettingsWatcher
from treadle.core.seeds import Seeds
from treadle.core.walk import is_run
from treadle.data.samples import Keys, Samples, has_epochs
from treadle.data.source import LoadedStep, Position, ReadContext
from treadle.data.workers import PREFETCH, Startup, Workers, seen_as_worker, starting
from treadle.errors import warn
from treadle.learners.protocol import MicroBatch

T = TypeVar("T")

_RESTARTS_IN_A_ROW = 4


@dataclass(slots=True)
class PlannedStep:
    """A step: what each micro-batch is read with, what its samples are called, and what follows."""

    keys: Sequence[Keys]
    indices: Sequence[Any]
    after: Position


@dataclass(eq=False)
class Loading:
    """How a source loads. Each worker calls `set_up(number)` first.

    Workers that have a `set_up` are started for each epoch, unless they are `persistent`.
    """

    workers: int
    set_up: Callable[[int], object] | None = None
    persistent: bool = False
    start_method: str | None = None

    def steps(
        self, samples: Samples, planned: Iterator[PlannedStep], epoch: int, context: ReadContext
    ) -> Generator[LoadedStep]:
        with context.naming_errors():
            if self.workers:
                yield from self._prefetched(samples, planned, epoch, context)
                return
            for step in planned:
                tasks = _tasks(step, context)
                yield _loaded_step(
                    step, tasks, [load(samples, context.seeds, *each) for each in tasks]
                )

    def _prefetched(
        self, samples: Samples, planned: Iterator[PlannedStep], epoch: int, context: ReadContext
    ) -> Generator[LoadedStep]:
        # A sampler may prepare the dataset as it begins, and the workers must see that.
        planned = itertools.chain([*itertools.islice(planned, 1)], planned)
        pool, count = self._pool(samples, context), self.workers
        waiting: deque[tuple[PlannedStep, list[_Task], list[int]]] = deque()
        ahead, ended, failure, idle, restarts = 0, False, None, False, 0
        watch: SettingsWatcher | None = None

        def submit(place: int, tasks: list[_Task], owners: list[int]) -> None:
            done = context.steps_done() + place if context.training else None
            for owner, task in zip(owners, tasks, strict=True):
                pool.workers.submit(owner, (epoch, *task), done)

        try:
            while True:
                while not ended and (ahead < count * PREFETCH or len(waiting) < PREFETCH):
                    try:
                        step = next(planned)
                    except Exception as error:
                        # The steps before a sampler's error are still trained.
                        ended, failure = True, None if isinstance(error, StopIteration) else error
                        pool.end_epoch()
                        break
                    tasks = _tasks(step, context)
                    # By position, since a dataset may ask which worker it is in.
                    first = (step.after.micro_batches - len(step.keys)) // context.processes
                    owners = [(first + n) % count for n in range(len(tasks))]
                    submit(len(waiting), tasks, owners)
                    waiting.append((step, tasks, owners))
                    ahead += len(tasks) or 1
                if not waiting:
                    break
                watch = watch or SettingsWatcher(samples.objects() if context.training else {})
                step, tasks, owners = waiting.popleft()
                loaded = _loaded_step(step, tasks, [pool.workers.result(owner) for owner in owners])
                ahead, idle = ahead - (len(tasks) or 1), ended and not waiting
                watch.note()
                yield loaded
                del loaded  # Its memory can then be filled again.
                changed = None if idle else watch.changed()
                restarts = restarts + 1 if changed else 0
                if changed:
                    # What was loaded ahead is stale, and a resumed run would not load it so.
                    pool.workers.close()
                    pool, watch = self._pool(samples, context), None
                    for place, (_, tasks, owners) in enumerate(waiting):
                        submit(place, tasks, owners)
                    if ended:
                        pool.end_epoch()
                if restarts == _RESTARTS_IN_A_ROW:
                    warn(
                        "workers-restarting",
                        f"The script changes {changed} at every step, so the workers are started "
                        "anew each time, which is slow. Change it less often, or use no workers.",
                    )
            if failure is not None:
                raise failure
        finally:
            if idle and (kept := _kept.get()) is not None and pool.imprint is not None:
                kept.pools.setdefault(self, {})[context.training] = pool
            else:
                pool.workers.close()

    def _pool(self, samples: Samples, context: ReadContext) -> "_Pool":
        """The last epoch's workers, if new ones would have the same data."""
        kept, imprint = _kept.get(), None
        restarts = (self.set_up is not None and not self.persistent) or has_epochs(samples.given)
        if kept is not None and not restarts:
            imprint = DeepFingerprint(samples.objects())
            pool = kept.pools.get(self, {}).pop(context.training, None)
            if pool is not None and pool.serves(samples, context, imprint, kept.code):
                return pool
            if pool is not None:
                pool.workers.close()
        # Workers that the script asked to persist may keep what they have changed.
        watches = imprint is not None and not self.persistent
        job = _Job(samples, context.seeds, self.workers, self.set_up, watches)
        with starting(Startup(self.start_method, job.role)):
            return _Pool(Workers(self.workers, job), job, imprint)


_Task = tuple[Keys, int]


def _tasks(step: PlannedStep, context: ReadContext) -> list[_Task]:
    before = step.after.micro_batches - len(step.keys)
    return [(step.keys[index], before + index) for index in context.to_load(len(step.keys), before)]


def _loaded_step(
    step: PlannedStep, tasks: list[_Task], batches: list[tuple[Any, int]]
) -> LoadedStep:
    first = step.after.micro_batches - len(step.keys)
    micro_batches = [
        MicroBatch(batch, samples, at - first, at)
        for (_, at), (batch, samples) in zip(tasks, batches, strict=True)
    ]
    return LoadedStep(micro_batches, step.indices, step.after)


def load(samples: Samples, seeds: Seeds, keys: Keys, position: int) -> tuple[Any, int]:
    """The micro-batch at a position of the run, and its number of samples."""
    if not samples.runs_user_code:
        return samples.load(keys)
    return seeded(samples, seeds, position, lambda: samples.load(keys))


def seeded(samples: Samples, seeds: Seeds, position: int, read: Callable[[], T]) -> T:
    def attempt() -> T:
        seeds.apply("load", position)
        return read()

    try:
        # The thread count changes the bits of a sum, and a worker has one thread.
        with frameworks.one_thread():
            return seeded_load(attempt, samples.unsearched())
    except StopIteration as error:
        notes = getattr(error, "__notes__", [])
        raise RuntimeError(" ".join(["The dataset raised StopIteration.", *notes])) from error


@dataclass
class _Job:
    """What a worker does with a task. The task None asks whether it has changed its data."""

    samples: Samples
    seeds: Seeds
    count: int
    set_up: Callable[[int], object] | None
    watches: bool
    _number: int = 0
    _is_set_up: bool = False
    _imprint: DeepFingerprint | None = None

    @contextmanager
    def role(self, number: int) -> Iterator[None]:
        self._number = number
        yield

    def __call__(self, task: tuple[int, Keys, int] | None) -> Any:
        if task is None:
            first = self._imprint
            return first is not None and bool(
                first.changed(DeepFingerprint(self.samples.objects()))
            )
        epoch, keys, position = task
        seed = self.seeds.derive("worker", epoch) // 2 + self._number
        with seen_as_worker(self._number, self.count, seed, self.samples.given):
            if not self._is_set_up:
                self._begin(epoch)
            return load(self.samples, self.seeds, keys, position)

    def _begin(self, epoch: int) -> None:
        if self.set_up is not None:
            self.seeds.apply(f"worker {self._number}", epoch)
            self.set_up(self._number)
        self._is_set_up = True
        if self.watches:
            self._imprint = DeepFingerprint(self.samples.objects())


@dataclass
class _Pool:
    """Workers, with what the loop's process had when they were started."""

    workers: Workers
    job: _Job
    imprint: DeepFingerprint | None
    environment: tuple[Any, ...] = field(default_factory=lambda: _environment())

    def end_epoch(self) -> None:
        for worker in range(self.job.count if self.imprint else 0):
            self.workers.submit(worker, None)

    def serves(
        self, samples: Samples, context: ReadContext, now: DeepFingerprint, code: "Code | None"
    ) -> bool:
        assert self.imprint is not None
        same = samples is self.job.samples and context.seeds is self.job.seeds
        if not same or self.imprint.changed(now) or self.environment != _environment():
            return False
        if any(map(is_run, now.values.values())):
            return False  # The data reads the run's step or epoch.
        if bool(now.hidden) if code is None else now.can_be_changed_by(code()):
            return False
        return not any(self.workers.result(worker) for worker in range(self.job.count))


def _environment() -> tuple[Any, ...]:
    return dict(os.environ), os.stat(".").st_ino


Code = Callable[[], Mapping[str, Any]]


@dataclass
class _Kept:
    code: Code | None
    pools: "weakref.WeakKeyDictionary[Loading, dict[bool, _Pool]]"


_kept: ContextVar[_Kept | None] = ContextVar("treadle_kept_workers", default=None)


@contextmanager
def keeping_workers(code: Code | None) -> Iterator[None]:
    """Inside the block, workers may serve another epoch, as a large process is slow to fork.

    `code` gives all of the script that runs meanwhile, if that is known.
    """
    token = _kept.set(kept := _Kept(code, weakref.WeakKeyDictionary()))
    try:
        yield
    finally:
        _kept.reset(token)
        for pools in [*kept.pools.values()]:
            for pool in pools.values():
                pool.workers.close()
