"""FRAMEWORK DIRECTORY AGAIN: resumes a stored run, saves it as it is in AGAIN, and finishes it."""

import sys

from tests.stored.program import fit, launch

framework, directory, again = sys.argv[1:]
run = launch(framework, directory)
assert (run.resumed, run.step, run.epoch) == (True, 6, 1)
run.checkpoint(again)
fit(run)
with run.best_weights():
    print(run.validate().metrics["valid/loss"])
