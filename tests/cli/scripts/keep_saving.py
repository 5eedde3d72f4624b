"""DIRECTORY: keeps replacing its checkpoints."""

import sys

import treadle

from tests.support.models import one_variable

run, _ = one_variable(directory=sys.argv[1], keep=2)
run.on("checkpoint", once=2)(lambda run: print("saved"))
run.fit(steps=10**9, validate=None, checkpoint=treadle.every(steps=20))
