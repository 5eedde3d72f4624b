"""What a token budget saves on real text, and what planning an epoch costs.

    python benchmarks/token_batches.py

Times are this process's CPU time on one thread. It exits with 1 if a target is missed.
"""

import dataclasses
import multiprocessing
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import treadle

ROOT = Path(__file__).parents[1]
ROUNDS, STEPS_PER_ROUND = 6, 8


def padding(source, lengths):
    """The share of an epoch's padded tokens that are padding."""
    run = treadle.Run(lambda batch: None, source, sinks=[])
    parts = [part for step in range(len(source)) for part in run.samples(step + 1)]
    return 1 - lengths.sum() / sum(len(part) * lengths[part].max() for part in parts)


def tokens_per_second(run, lengths, steps):
    numbers = range(run.step + 1, run.step + steps + 1)
    tokens = sum(lengths[part].sum() for step in numbers for part in run.samples(step))
    start = time.process_time()
    run.train(steps)
    return tokens / (time.process_time() - start)


def compare_training():
    # Imported here, so that the processes that measure planning hold no PyTorch.
    sys.path.insert(0, str(ROOT))
    import torch

    from benchmarks import paragraphs as example

    torch.set_num_threads(1)
    size = dataclasses.replace(example.FULL, width=128, layers=2, max_tokens=2048, accumulate=1)
    samples = example.read_corpus(size)
    lengths = np.array([len(sample) for sample in samples])
    print(f"{len(samples):,} samples of {lengths.mean():.0f} bytes on average")

    # One baseline has as many real tokens in a step, and the other the same bound on memory.
    counts = (round(size.max_tokens / lengths.mean()), size.max_tokens // size.context)
    sources = {"token budget": example.make_batches(samples, size)}
    for count in counts:
        sources[f"batches of {count}"] = treadle.Batches(samples, count, collate=example.collate)
    runs = {}
    for name, source in sources.items():
        treadle.seed(0)
        learner = example.make_learner(example.Transformer(size), size)
        runs[name] = treadle.Run(learner, source, sinks=[])
        runs[name].train(2)
    rates = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            # Each gets about the same number of tokens.
            steps = round(STEPS_PER_ROUND * len(sources[name]) / len(sources["token budget"]))
            rates[name].append(tokens_per_second(run, lengths, steps))

    padded = {name: padding(source, lengths) for name, source in sources.items()}
    ratios = {name: np.divide(rates["token budget"], own) for name, own in rates.items()}
    for name, own in ratios.items():
        print(
            f"{name:14} padding {padded[name]:5.1%}  {statistics.median(rates[name]):7,.0f} "
            f"tokens/s  token budget over this {np.median(own):.2f}x "
            f"({own.min():.2f} to {own.max():.2f})"
        )
    speed_up = min(np.median(own) for name, own in ratios.items() if name != "token budget")
    return {"padding under 5%": padded["token budget"] < 0.05, "1.5x as fast": speed_up >= 1.5}


def plan_epoch(count, shuffle):
    """Seconds from the lengths to the first step's samples, and the process's peak in MB."""
    lengths = np.random.default_rng(0).lognormal(4.5, 1.0, count).clip(1, 2048).astype(np.int32)
    start = time.process_time()
    source = treadle.TokenBatches(range(count), lengths, 4096, shuffle=shuffle)
    treadle.Run(lambda batch: None, source, sinks=[]).samples(1)
    seconds = time.process_time() - start
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure_planning():
    met = {}
    for name, shuffle in (("shuffled", True), ("in order", False)):
        found = []
        for count in (1_000_000, 10_000_000):
            # A new process each time, since the peak never falls.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, peak = pool.apply(plan_epoch, (count, shuffle))
            print(f"planning {count:>10,} samples, {name}: {seconds:5.2f} s, {peak:4.0f} MB")
            found.append(seconds)
        met[f"10 million, {name}, in 10 s and 1 GB"] = seconds < 10 and peak < 1000
        met[f"about linear, {name}"] = found[1] < 15 * found[0]
    return met


if __name__ == "__main__":
    targets = measure_planning() | compare_training()
    for target, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'} {target}")
    sys.exit(not all(targets.values()))
