"""Any order of work, pauses, crashes and resumes, against a run that was never interrupted."""

import copy
import functools
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import treadle

from tests.support import compare
from tests.support.models import Counter, network, noisy

MOST_RULES, MOST_STEPS = 20, 5
KEEP = 2


class Crash(Exception):
    pass


def launch(directory):
    """The run, and a function that gives all of its state."""
    optimizers = []

    def learner(optimizer):
        optimizers.append(optimizer)
        return {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9), "clip_norm": 1}

    run, model = noisy(directory, model=network(), learner=learner, keep=KEEP)
    drawn = run.track("drawn", Counter(0.0))

    @run.on("epoch_start", "step", "epoch")
    def draw(run):
        drawn.value += torch.rand(()).item()

    def state():
        return {
            "model": model.state_dict(),
            "moments": optimizers[0].state_dict()["state"],
            "numbers": [optimizers[0].param_groups[0]["lr"], drawn.value, run.totals["loss"]],
            "epoch": compare.untimed(run.epoch_metrics),
        }

    return run, state


@functools.cache
def unbroken():
    """By step: the state, the step's row, and the row of a validation after it."""
    states = []
    with tempfile.TemporaryDirectory() as directory:
        run, state = launch(directory)
        for _ in range(MOST_RULES * MOST_STEPS + 1):
            states.append(copy.deepcopy(state()))
            run.execute([treadle.Validate(), treadle.Train(1)])
        rows = compare.rows(directory)
    return states, [None, *rows[1::2]], rows[::2]


class AnyOrder(RuleBasedStateMachine):
    """The model is only a step, a list of rows, and the same two at each checkpoint."""

    def __init__(self):
        super().__init__()
        self.states, self.step_rows, self.validation_rows = unbroken()
        self.folder = Path(tempfile.mkdtemp())
        self.directory = self.folder / "0"
        self.step, self.rows, self.saved = 0, [], {}
        self.run, self.state = launch(self.directory)

    def teardown(self):
        shutil.rmtree(self.folder)

    def expect_steps(self, steps):
        self.rows = self.rows + self.step_rows[self.step + 1 : self.step + 1 + steps]
        self.step += steps

    def expect_checkpoint(self):
        self.saved = dict(sorted({**self.saved, self.step: self.rows}.items())[-KEEP:])

    @precondition(lambda self: self.run)
    @rule(steps=st.integers(1, MOST_STEPS))
    def train(self, steps):
        self.expect_steps(steps)
        assert self.run.train(steps).step == self.step

    @precondition(lambda self: self.run)
    @rule()
    def validate(self):
        expected = self.validation_rows[self.step]
        self.rows = [*self.rows, expected]
        assert self.run.validate().metrics["valid/loss"] == expected["valid/loss"]

    @precondition(lambda self: self.run)
    @rule(steps_meanwhile=st.integers(0, MOST_STEPS))
    def checkpoint(self, steps_meanwhile):
        self.expect_checkpoint()
        self.expect_steps(steps_meanwhile)
        self.run.execute([treadle.Checkpoint(wait=False), treadle.Train(steps_meanwhile)])

    @precondition(lambda self: self.run)
    @rule(after=st.integers(1, MOST_STEPS), leave=st.booleans())
    def pause(self, after, leave):
        self.expect_steps(after)
        self.expect_checkpoint()
        self.run.on("step", once=self.step)(lambda run: run.pause())
        self.run.execute([treadle.Train(MOST_STEPS + 1), treadle.Validate()])
        self.run = None if leave else self.run

    @precondition(lambda self: self.run)
    @rule(after=st.integers(1, MOST_STEPS), killed=st.booleans())
    def crash(self, after, killed):
        """A copy of the directory, made in the middle of the work, is what a kill would leave."""
        left = self.folder / str(int(self.directory.name) + 1)

        @self.run.on("step", once=self.step + after)
        def fail(run):
            shutil.copytree(self.directory, left)
            raise Crash

        with pytest.raises(Crash):
            self.run.train(MOST_STEPS)
        if killed:
            self.directory = left
        else:
            shutil.rmtree(left)
        self.run = None

    @rule()
    def resume(self):
        self.step = max(self.saved, default=0)
        self.rows = self.saved.get(self.step, [])
        self.run, self.state = launch(self.directory)
        assert self.run.resumed == bool(self.saved)
        self.run.train(0)  # The later rows stay until there is work.

    @invariant()
    def is_where_the_unbroken_run_was(self):
        assert compare.saved_steps(self.directory) == list(self.saved)
        if self.run:
            assert (self.run.step, self.run.epoch) == (self.step, self.step // 4)
            torch.testing.assert_close(self.state(), self.states[self.step], rtol=0, atol=0)
            written = (self.directory / "metrics.jsonl").exists()
            assert (compare.rows(self.directory) if written else []) == self.rows


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=16, stateful_step_count=MOST_RULES)
