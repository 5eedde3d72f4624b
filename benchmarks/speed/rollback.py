"""What `Rollback` adds to a run that has no spike."""

import treadle
from benchmarks.speed.transformer import SMALL, make_run
from benchmarks.timing import in_stretches, scratch

STEPS = 50


def going_on(directory, recover):
    """One `fit`, paused after each stretch, since a new one would save as it begins."""
    run = make_run(SMALL, directory, None)
    run.on("step", every=STEPS)(treadle.Run.pause)
    return lambda steps: run.fit(steps=10**9, recover=recover)


def measure(quick):
    with scratch() as folder:
        guards = {"Unwatched": None, "With `Rollback`": treadle.Rollback()}
        loops = {name: going_on(folder / name, guard) for name, guard in guards.items()}
        times = in_stretches("Small transformer", loops, STEPS, 2 if quick else 41)
    yield times
    yield times.at_most(1.01, "A run that `Rollback` watches", "With `Rollback`")
