"""DIRECTORY STEP: logs images and texts on several processes, which are killed at that step."""

import os
import signal
import sys

import treadle
import treadle.torch

from tests.metrics.test_media import logging_run

treadle.torch.setup()
run = logging_run(sys.argv[1])


@run.on("step", when=lambda run: run.step == int(sys.argv[2]))
def kill(run):
    run.validate()
    run.group.gather(None)
    os.kill(os.getpid(), signal.SIGKILL)


run.fit(steps=4, validate=treadle.every(steps=2), checkpoint=treadle.every(steps=2))
