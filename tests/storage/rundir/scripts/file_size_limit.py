"""DIRECTORY: saves once, then sets a limit on files that no checkpoint fits in."""

import resource
import sys

import treadle

from tests.support.models import network, noisy

run, _ = noisy(sys.argv[1], model=network(width=2000))
run.checkpoint()
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
run.fit(steps=10**6, checkpoint=treadle.every(steps=1))
