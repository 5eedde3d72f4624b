"""DIRECTORY: trains for ever, with nothing to validate on."""

import sys

import treadle

run = treadle.Run(lambda batch: {}, treadle.Batches([1], 1), directory=sys.argv[1])
run.on("step", once=1)(lambda run: print("training"))
run.fit(steps=10**9)
