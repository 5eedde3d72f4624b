"""DIRECTORY STEP: trains until that step, and saves."""

import sys

import treadle

from tests.support.models import noisy

run, _ = noisy(sys.argv[1], learner={})
run.execute([treadle.Train(until=int(sys.argv[2])), treadle.Checkpoint()])
