"""The memory of `predict`, as the samples go from a hundred thousand to a million."""

import numpy as np
import psutil
import pyarrow.dataset

import treadle
from benchmarks.timing import Target, scratch

WIDTH = 32
FLAT = 20e6
"""Bytes. The values of the further 900,000 samples take 122 MB."""


def measure(quick):
    samples, sizes = 10**5 if quick else 10**6, []
    process, generator = psutil.Process(), np.random.default_rng(0)

    def embed(batch):
        sizes.append(process.memory_info().rss)
        return {"embedding": generator.random((len(batch), WIDTH), np.float32)}

    with scratch() as folder:
        treadle.predict(embed, treadle.Batches(np.arange(samples), 250), directory=folder)
        if (rows := pyarrow.dataset.dataset(folder).count_rows()) != samples:
            raise RuntimeError(f"There are {rows} rows, not {samples}.")
    grown = max(sizes) - max(sizes[: len(sizes) // 10])
    yield Target(
        f"Memory of `predict` from sample {samples // 10:,} to {samples:,}",
        f"flat: under {FLAT / 1e6:.0f} MB more",
        f"{grown / 1e6:.1f} MB more",
        grown < FLAT,
    )
