"""DIRECTORY: saves at every step, and keeps one checkpoint."""

import sys

import treadle

from tests.support.models import noisy

run, _ = noisy(sys.argv[1], keep=1)
run.checkpoint()
run.fit(steps=4, checkpoint=treadle.every(steps=1))
