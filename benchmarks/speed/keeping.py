"""Whether a save takes longer in a run that keeps many checkpoints."""

from functools import partial

import treadle
from benchmarks.timing import Times, interleave, scratch, seconds

SAVES = 10


def run_with(count, directory):
    """Once it has `count` checkpoints, each save deletes the oldest."""
    data = treadle.Batches([0], 1)
    run = treadle.Run(lambda batch: {}, data, directory=directory, keep=count, sinks=[])
    save(run, count)
    return run


def save(run, times):
    run.execute([treadle.Train(1), treadle.Checkpoint()] * times)


def measure(quick):
    counts, rounds = ((10, 30), 2) if quick else ((100, 1000), 21)
    with scratch() as folder:
        runs = {f"{count:,} kept": run_with(count, folder / str(count)) for count in counts}
        loops = {name: partial(seconds, save, run, SAVES) for name, run in runs.items()}
        times = Times(f"{SAVES} saves of a tiny run", interleave(loops, rounds))
    yield times
    yield times.at_most(1.25, "A save with 1,000 checkpoints kept, against 100", [*runs][-1])
