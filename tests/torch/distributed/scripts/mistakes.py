"""MISTAKE: makes that mistake, which only several processes can make."""

import os
import sys

import treadle

from tests.support.models import noisy

rank = int(os.environ["RANK"])
match sys.argv[1]:
    case "batches split by rank":
        treadle.Run(lambda batch: {}, treadle.Batches(range(33)[rank::2], 4)).fit(epochs=1)
    case "stream split by rank":
        data = treadle.Stream(range(32)[rank::2], batch_size=4)
        treadle.Run(lambda batch: {}, data).fit(epochs=1)
    case "seed by rank":
        noisy(seed=rank)
    case "exact without micro-batches":
        noisy(exact=True)
