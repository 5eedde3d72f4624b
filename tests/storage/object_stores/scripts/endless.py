"""LEASE [NAME]: trains for ever. With a name, it passes for a launch on another machine."""

import platform
import sys
import time

import fsspec

import treadle

from tests.support.stores import summing

if sys.argv[2:]:
    platform.node = lambda: sys.argv[2]
fsspec.config.conf["treadle"] = {"lease": float(sys.argv[1])}
run, _ = summing("strict://run")
run.execute([treadle.Train(2), treadle.Checkpoint()])
run.on("step")(lambda run: print("working") or time.sleep(0.02))
run.fit(steps=10**9, checkpoint=None)
