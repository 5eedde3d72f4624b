"""DIRECTORY: never ends step 6, and tries to save on its way out."""

import sys
import time

import treadle

from tests.support.models import classify, noisy


def loss_fn(model, batch):
    while run.step == 5:
        print("stuck")
        time.sleep(0.01)
    return classify(model, batch)


run, _ = noisy(sys.argv[1], loss_fn=loss_fn)
run.on("checkpoint")(lambda run: None)
try:
    run.fit(epochs=3, checkpoint=treadle.every(steps=2))
finally:
    run.checkpoint()
