"""What the cells of `test_notebook.py` call."""

import signal

import numpy as np

import treadle


def make_run(measure=lambda batch: {"loss": batch.mean()}, **options):
    data = treadle.Batches(np.ones(400), batch_size=2)
    return treadle.Run(treadle.Function(measure, eval_fn=measure), data, valid=data, **options)


def fit_and_interrupt():
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    before = list(map(signal.getsignal, numbers))
    run = make_run(directory="interrupted", sinks=[])
    run.on("step", once=3)(lambda run: signal.raise_signal(signal.SIGINT))
    begun = run.step
    try:
        run.fit(steps=5)
    except KeyboardInterrupt:
        print("interrupted", end=" ")
    print(begun, run.step, before == list(map(signal.getsignal, numbers)))
