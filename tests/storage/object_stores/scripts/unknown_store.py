"""Trains at an address where any request would fail, as there is no such driver."""

import treadle

data = treadle.Batches([1.0, 2.0], 1)
treadle.Run(lambda batch: {"x": batch[0]}, data, directory="unknown://bucket/run").fit(steps=4)
