"""DIRECTORY MOMENT SIGNAL: signals its process group in a step, a validation or a save."""

import os
import sys

import treadle

from tests.support.models import Augmented, classify, noisy

directory, moment, number = sys.argv[1], sys.argv[2], int(sys.argv[3])
sent = []


def strike(now):
    if now == moment and run.step == (5 if now == "step" else 8) and not sent:
        sent.append(True)
        os.killpg(0, number)


def loss_fn(model, batch):
    strike("step" if model.training else "validation")
    return classify(model, batch)


class Saved:
    def state_dict(self):
        strike("save")
        return {}

    def load_state_dict(self, state):
        pass


run, _ = noisy(
    directory,
    loss_fn=loss_fn,
    train=treadle.Batches(Augmented(), 6, workers=2),
    valid=treadle.Batches(Augmented(11, seed=1), 4, workers=1),
)
run.track("saved", Saved())
try:
    run.fit(epochs=3, checkpoint=treadle.every(epochs=2))
except KeyboardInterrupt:
    sys.exit(130)
print("finished")
