"""Loading indexed data with two workers, beside PyTorch's `DataLoader`.

    python -m benchmarks.loading [--rounds 3] [--gigabytes 3]

The step does nothing, so all the time is what the training thread spends on getting its batches.
"""

import argparse
import statistics
import time

import numpy as np
from torch.utils.data import DataLoader

import treadle
from benchmarks.timing import Times, interleave

BATCH, WORKERS = 64, 2
WARM_UP, BATCHES = 6, 24
EPOCHS = 6


class Images:
    def __init__(self, batches, ballast=None):
        self.length, self.ballast = batches * BATCH, ballast
        self.image = np.ones((3, 224, 224), np.float32)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.image * index, index


def loader(data, **options):
    return DataLoader(data, BATCH, shuffle=True, num_workers=WORKERS, **options)


def batches(data):
    return treadle.Batches(data, BATCH, workers=WORKERS)


def arrivals(source, epochs, *, plain=False):
    """When each batch reached the step, which reads one number from each of its pages."""
    times = []

    def step(batch):
        np.asarray(batch[0]).reshape(-1)[::1024].sum()
        times.append(time.perf_counter())

    if plain:
        for _ in range(epochs):
            for batch in source:
                step(batch)
    else:
        treadle.Run(step, source, sinks=[]).fit(epochs=epochs)
    return times


def compare(title, data, epochs, measure, rounds, **options):
    loops = {
        "DataLoader": lambda: measure(arrivals(loader(data, **options), epochs, plain=True)),
        "Treadle, Batches": lambda: measure(arrivals(batches(data), epochs)),
        "Treadle, the same DataLoader": lambda: measure(arrivals(loader(data, **options), epochs)),
    }
    times = Times(title, interleave(loops, rounds))
    print(f"\n{title}. The target is at most 1.1×.")
    for name in loops:
        print(
            f"  {name:30}{1000 * statistics.median(times.taken(name)):7.1f} ms  {times.ratio(name)}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, default=3)
    options = parser.parse_args()

    def per_batch(times):
        return (times[-1] - times[WARM_UP - 1]) / BATCHES

    def per_start(times):
        """From an epoch's last batch to the next one's first."""
        return statistics.median(times[at] - times[at - 1] for at in range(2, len(times), 2))

    title = f"A batch of {BATCH} NumPy images"
    compare(title, Images(WARM_UP + BATCHES), 1, per_batch, options.rounds)
    data = Images(2, ballast=np.ones(int(options.gigabytes * 2**30), np.uint8))
    title = (
        f"Starting an epoch from a parent of {options.gigabytes:g} GB, against persistent workers"
    )
    compare(title, data, EPOCHS, per_start, options.rounds, persistent_workers=True)


if __name__ == "__main__":
    main()
