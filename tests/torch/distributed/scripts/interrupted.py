"""DIRECTORY TROUBLE: at step 7 the second process dies, or waits for the test, once."""

import os
import signal
import sys
import time
from pathlib import Path

import treadle

from tests.support.models import Augmented, noisy

directory, trouble = Path(sys.argv[1]), sys.argv[2]
flag = directory.with_suffix(".flag")
data = treadle.Batches(Augmented(48), 12, micro_batch_size=3, workers=1)
run, _ = noisy(directory, train=data, exact=True)
run.on("checkpoint")(lambda run: None)


@run.on("step", once=7)
def strike(run):
    if os.environ["RANK"] == "1" and not flag.exists():
        flag.with_suffix(".new").write_text(str(os.getpid()))
        flag.with_suffix(".new").rename(flag)
        if trouble == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        while flag.read_text():  # The test empties the file to let this process go on.
            time.sleep(0.01)


# With a signal on its way, the run must not finish before it arrives.
run.fit(steps=10**6 if trouble == "endless" else 12, checkpoint=treadle.every(steps=5))
