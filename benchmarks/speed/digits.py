"""The digits problem: a 64-128-128-10 network under Adam, on scikit-learn's 1,797 images."""

import math
import time
from functools import partial

from sklearn.datasets import load_digits

import treadle
from benchmarks.timing import Times, interleave, scratch, seconds

WIDTHS, RATE, BATCH, EPOCHS = (64, 128, 128, 10), 1e-3, 32, 50

_PIXELS, LABELS = load_digits(return_X_y=True)
IMAGES = (_PIXELS / 16).astype("float32")
STEPS_PER_EPOCH = math.ceil(len(LABELS) / BATCH)


def check_steps(done, epochs):
    """A loop that did less work would look fast."""
    if int(done) != epochs * STEPS_PER_EPOCH:
        raise RuntimeError(f"A loop did {int(done)} steps of {epochs * STEPS_PER_EPOCH}.")


def fitter(learner, directory, data=(IMAGES, LABELS)):
    """A function that trains for so many more epochs, saves, and returns the steps done."""
    run = treadle.Run(learner, treadle.Batches(data, BATCH), directory=directory, sinks=[])
    return lambda epochs: run.fit(epochs=run.epoch + epochs).step


def cold_and_warm(title, makers, epochs, rounds, *, forget, slow=()):
    """The times of loops that compile: from nothing, and then for as many epochs again.

    The third `Times` has the processor time that Python's thread took for those epochs.
    `make(directory)` returns a function like `fitter`'s. `forget()` empties the compiler's caches.
    """

    def phases(make, epochs):
        forget()
        with scratch() as directory:
            started = time.perf_counter()
            train = make(directory)
            train(epochs)
            cold, before = time.perf_counter() - started, time.thread_time()
            warm = seconds(lambda: check_steps(train(epochs), 2 * epochs))
            return cold, warm, time.thread_time() - before

    for make in makers.values():
        with scratch() as directory:
            make(directory)(1)  # What a library imports at its first use is nobody's time.
    measures = {name: partial(phases, make, epochs) for name, make in makers.items()}
    found = interleave(measures, rounds, slow=slow)
    return [
        Times(
            f"{title}, {epochs} epochs, {phase}",
            {name: [each and each[place] for each in own] for name, own in found.items()},
        )
        for place, phase in enumerate(["from the start", "once more", "Python's thread"])
    ]
