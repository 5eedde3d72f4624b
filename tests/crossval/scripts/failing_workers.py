"""Prints, as JSON, the errors that a fold gives by raising and by dying while another hangs."""

import json
import os
import time

import treadle


class Mine(Exception):
    pass


def fail():
    raise Mine("no good")


seen = []
for name, act in (("error", fail), ("death", lambda: os._exit(3))):

    def train_fold(fold, act=act):
        return act() if fold.index else time.sleep(600)

    try:
        treadle.cross_validate(train_fold, [([0], [1]), ([1], [0])], directory=name, jobs=2)
    except (Mine, treadle.StepError) as error:
        seen.append(" ".join([str(error), *getattr(error, "__notes__", ())]))
print(json.dumps(seen))
