"""EXAMPLE [FLAG...]: runs the search, and is killed at step 50 of its second trial."""

import os
import runpy
import signal
import sys

import treadle

del sys.argv[0]
execute = treadle.Run.execute


def execute_until_killed(run, plan):
    if run.directory.name == "trial-1":
        run.on("step", once=50)(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    execute(run, plan)


treadle.Run.execute = execute_until_killed
runpy.run_path(sys.argv[0], run_name="__main__")
