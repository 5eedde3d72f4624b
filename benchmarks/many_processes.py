"""The time that merging a step's metrics takes, on a simulated group of up to 1,024 processes.

    python -m benchmarks.many_processes

The main process is real. It has the most to do, and the others wait for it. What it would get from
another process is a copy of its own message, so pickling is counted and the network is not.
"""

import pickle
import statistics
import time
from unittest import mock

import numpy as np

import treadle
from treadle.core.distributed import JoinedGroup, pickled
from treadle.core.waiting import Watchdog
from treadle.engine.recorder import Recorder

SIZES, METRICS, STEPS = (1, 4, 64, 1024), 11, 50


class SimulatedGroup(JoinedGroup):
    """The main one of `size` processes that all send the same. `log` lists what it does."""

    def __init__(self, size):
        self.size, self.watchdog, self.log = size, Watchdog(0, None), []

    def side_channel(self):
        return self

    def _gather(self, label, value):
        self.log.append("gather")
        return [value] * self.size

    def _add_up(self, label, numbers):
        self.log.append("add up")
        return [self.size * each for each in numbers]

    def _post_flags(self, label, flags):
        self.log.append("post")
        return lambda: self.log.append("wait") or flags

    def _pass_on(self, label, value, target, source):
        self.log.append("receive")
        return pickle.loads(pickled(value))

    def _broadcast(self, label, value):
        self.log.append("broadcast")
        return pickle.loads(pickled(value))


def merge_seconds(size, *, exact):
    """The median over steps that are each merged alone, as they are for a handler of `step`."""
    seconds, sync = [], Recorder.sync

    def timed_sync(recorder, **options):
        started = time.thread_time()
        sync(recorder, **options)
        seconds.append(time.thread_time() - started)

    def step(batch):
        return {f"metric {number}": float(batch[0]) / 7 for number in range(METRICS)}

    data = treadle.Batches(np.arange(size * STEPS), size, micro_batch_size=1)
    with mock.patch("treadle.core.frameworks.group", return_value=SimulatedGroup(size)):
        run = treadle.Run(step, data, exact=exact, sinks=[])
        run.on("step")(lambda run: run.metrics)
        with mock.patch.object(Recorder, "sync", timed_sync):
            run.train(STEPS)
    # The other calls found nothing to merge.
    return statistics.median(sorted(seconds)[-STEPS:])


def main():
    print(f"| Processes | {' | '.join(f'{size:,}' for size in SIZES)} |")
    print("|---" * (len(SIZES) + 1) + "|")
    for name, exact in (("By default", False), ("`exact=True`", True)):
        cells = (f"{merge_seconds(size, exact=exact) * 1000:.1f} ms" for size in SIZES)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
