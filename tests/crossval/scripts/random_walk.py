"""JOBS DIRECTORY [hold]: three folds, of which `hold` keeps the last two from finishing.

It uses no framework, so that workers start in a moment.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

import treadle

jobs, directory, hold = int(sys.argv[1]), sys.argv[2], sys.argv[3:]


class Walk:
    at = 0.0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def train_fold(fold):
    walk = Walk()

    def step(batch):
        walk.at += float(batch.sum() * np.random.rand())
        return {}

    data = treadle.Batches(fold.train, 2)
    run = treadle.Run(step, data, directory=fold.directory, seed=fold.seed, sinks=[])
    run.track("walk", walk)
    if hold and fold.index:
        run.train(7)
        run.checkpoint()
        run.on("step", once=8)(lambda run: Path(f"held-{fold.index}-{os.getpid()}").touch())
        run.on("step")(lambda run: time.sleep(0.5))
    run.fit(steps=200)
    return {"guess": fold.test * walk.at, "restarts": run.restarts}


splits = [(np.delete(np.arange(9), np.s_[i::3]), np.arange(i, 9, 3)) for i in range(3)]
result = treadle.cross_validate(train_fold, splits, directory=directory, jobs=jobs)
print(result)
