"""Two processes count their exchanges, and their waits for each other, under various callbacks."""

import operator

import pytest
import torch.distributed as dist

import treadle
import treadle.torch
from treadle.core.signals import StopFlags

STEPS = 40


class Quiet(treadle.Callback):
    steps = rows = 0

    def on_before_step(self, run):
        treadle.log("before", run.step)

    def on_step(self, run):
        self.steps += 1
        treadle.log("after", run.step)

    def on_rows(self, run, rows):
        self.rows += sum(row["train/before"] + 1 == row["train/after"] for row in rows)


class Reading(treadle.Callback):
    def on_step(self, run):
        if run.is_main:
            self.look(run)

    def look(self, run):
        assert run.metrics["train/step"] == run.step - 1


class Stopping(treadle.Callback):
    def on_step(self, run):
        if not run.is_main and run.step == 7:
            run.stop()


class Hiding(treadle.Callback):
    def on_step(self, run):
        operator.attrgetter("metrics")(run)


def make(*callbacks, directory=None):
    data = treadle.Batches([0] * 200, 2, micro_batch_size=1)
    run = treadle.Run(lambda batch: {"step": run.step}, data, directory=directory, sinks=[])
    for each in callbacks:
        run.add(each)
    return run


def cost(run):
    """The collectives and the blocking agreements that a further `STEPS` steps add."""
    counts = []

    def counting(function):
        def call(*arguments, **options):
            counts[-1] += 1
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((dist, "all_reduce"), (dist, "all_gather"), (StopFlags, "agree")):
            patch.setattr(owner, name, counting(getattr(owner, name)))
        for steps in (1, 1, 1 + STEPS):
            counts.append(0)
            run.train(steps)
    return counts[2] - counts[1]


if __name__ == "__main__":
    treadle.torch.setup()
    # One exchange of flags a step, for which nobody waits.
    bare = cost(make())
    assert bare <= STEPS + 2, bare
    assert cost(make(treadle.Profile(10), directory="built-in")) == bare
    assert cost(make(quiet := Quiet())) == bare
    assert quiet.steps == quiet.rows == STEPS + 3
    assert cost(make(Reading())) > 2 * bare
    assert make(Stopping()).fit(steps=20).step == 7
    with pytest.raises(treadle.UsageError, match="synchronous = True"):
        make(Hiding()).train(1)
    Hiding.synchronous = True
    assert make(Hiding()).train(2).step == 2
    print("done")
