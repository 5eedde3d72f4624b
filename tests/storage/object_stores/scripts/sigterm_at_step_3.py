"""Trains in the store, and gets SIGTERM at step 3."""

import os
import signal

from tests.support.stores import summing

run, _ = summing("strict://run")
run.on("step", once=3)(lambda run: os.kill(os.getpid(), signal.SIGTERM))
run.fit(steps=8)
