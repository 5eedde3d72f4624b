"""Executing the plan, and saying how it ended."""

from treadle.engine.best import Best
from treadle.engine.engine import Executor
from treadle.engine.fit_memory import FitMemory
from treadle.engine.fitting.endless import EpochWatch, check_needs_no_epoch
from treadle.engine.fitting.options import Fitted, Options
from treadle.engine.fitting.plan import Plan, Stream
from treadle.engine.state import Progress
from treadle.engine.workloads import Checkpoint
from treadle.errors import UsageError
from treadle.metrics.values import scalars
from treadle.sinks.display import rounded

_WHY = {
    "epochs": "it has done its epochs",
    "steps": "it has done its steps",
    "patience": "patience ran out",
    "min_lr": "the learning rate reached min_lr",
    "stopped": "it was stopped",
}


def fit(executor: Executor, options: Options) -> Fitted:
    if executor.stint.active:
        raise UsageError("This run is already working. Call fit outside handlers and plans.")
    loop, note = executor.loop, executor.stint.sinks.note
    memory, progress = executor.saver.contents.memory, loop.progress
    endless = loop.feed.source.may_be_endless() and not progress.steps_per_epoch
    if endless and loop.feed.source.endless:
        check_needs_no_epoch(options, note)
        endless = False
    watch = EpochWatch(options, progress, may_be_endless=endless and loop.group.rank == 0)
    plan = Plan(
        options,
        memory,
        progress,
        loop.learner,
        executor.saver,
        executor.best,
        executor.requests,
        loop.group,
        note,
        watch,
    )

    def workloads() -> Stream:
        before = (progress.step, dict(memory.validated))
        changed, contents.gaps.unsaved = contents.gaps.unsaved, set()
        # Saving other weights at a best's step would call for a copy of its checkpoint.
        is_best = progress.step in memory.best_steps(options.keep.best) and "weights" in changed
        if changed and not is_best and options.checkpoint is not None:
            yield Checkpoint(wait=False)
        yield from plan.workloads()
        if plan.reason != "paused":
            executor.reporter.outcome = "finished"
            idle = before == (progress.step, memory.validated)
            note(_ending(plan, idle=idle))

    contents, name = executor.saver.contents, f"fit {options.limits}"
    _check_steps_are_left(memory, progress, options, name)
    executor.check_own_weights()
    contents.script.stale = True
    contents.script.share()
    contents.gaps.end(name)
    memory.limits, memory.asked = options.limits, options.goal or memory.asked
    autosave = executor.autosave
    autosave.fitting, autosave.turned_off = True, options.checkpoint is None
    try:
        executor.execute(workloads(), last_step=_last_step(executor, options), fit=True)
    finally:
        memory.limits, autosave.fitting, autosave.turned_off = None, False, False
    if plan.reason != "paused":
        loop.learner.finished()
        contents.gaps.begin(name)
    standing, best = memory.best, None
    if standing is not None and standing.step is not None and standing.value is not None:
        best = Best(standing.step, standing.value, executor.best.path())
    metrics = scalars(executor.ledger.latest)
    return Fitted(progress.step, plan.reason != "paused", plan.reason, metrics, best)


def _check_steps_are_left(
    memory: FitMemory, progress: Progress, options: Options, name: str
) -> None:
    """`start_from` keeps the other run's step, so a fine-tune could end before it has begun."""
    if memory.taken_over is None or memory.taken_over[0] != progress.step:
        return
    _, fits, differs = memory.taken_over
    limits = ((progress.step, options.steps), (progress.epoch, options.epochs))
    beyond = [done - limit for done, limit in limits if limit is not None and done >= limit]
    # The same script may be going through the fits that the other run has finished.
    if beyond and name not in fits[:-1] and (differs or (fits and max(beyond) > 0)):
        raise UsageError(
            f"This fit would make no step: start_from carries on from step {progress.step:,} "
            f"(epoch {progress.epoch:,}), and epochs and steps are totals. Raise the limit, or "
            "start again at step 0 with start_from=treadle.weights(path)."
        )


def _last_step(executor: Executor, options: Options) -> int | None:
    loop, epochs = executor.loop, options.epochs
    by_epochs = None if epochs is None else loop.progress.last_step(epochs, loop.feed)
    return min((step for step in (by_epochs, options.steps) if step is not None), default=None)


def _ending(plan: Plan, *, idle: bool) -> str:
    opening = "Nothing left to do: the run already finished" if idle else "Finished"
    text = f"{opening} at step {plan.progress.step:,}, as {_WHY[plan.reason]}."
    best = plan.memory.best
    if best is not None and best.step is not None:
        text += f" Best {best.name}: {rounded(best.value)} at step {best.step:,}."
    return text
