"""ADDRESS: saves at step 2 and is killed at step 5, under the name of another machine."""

import os
import platform
import signal
import sys

import treadle

from tests.support.stores import summing

platform.node = lambda: "a machine that is gone"
run, _ = summing(sys.argv[1], keep=1)
run.execute([treadle.Train(2), treadle.Checkpoint(), treadle.Train(2)])
run.on("step")(lambda run: os.kill(os.getpid(), signal.SIGKILL))
run.train(1)
