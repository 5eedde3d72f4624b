"""DIRECTORY: holds up the save of step 4 until step 7 is done."""

import sys
import threading

import treadle

from tests.support.models import noisy

trained = threading.Event()
sys.addaudithook(lambda name, a: name == "os.mkdir" and "step-" in a[0] and trained.wait())
run, _ = noisy(sys.argv[1])
run.on("step", once=7)(lambda run: trained.set())
run.fit(steps=8, checkpoint=treadle.every(steps=4))
