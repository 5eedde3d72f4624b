"""Calling a learner as the engine does, with no run in between."""

from treadle.core.seeds import Seeds
from treadle.learners.protocol import MicroBatch, State, Step
from treadle.storage.checkpoint.reader import StoredCheckpoint


def make_steps(learner, batch, numbers, *, skipped=(), epoch=3):
    """Every step has the same batch. Returns the rate ahead of each."""
    rates = []
    with learner.working():
        for number in numbers:
            rates.append(learner.learning_rate())
            size = len(batch[0])
            own = [] if number in skipped else [MicroBatch(batch, size, 0, number)]
            step = Step(number, own, len(own), size, number % epoch == 0, Seeds(0), sizes=[size])
            learner.step(step) if own else learner.skip(step)
    return rates


def go_back(learner, path):
    stored, lazily = StoredCheckpoint(path), learner.sharded
    state = State(stored.read("weights", lazily=lazily), stored.read("learner", lazily=lazily))
    learner.restore(state, stored.read("settings")["learner"])
