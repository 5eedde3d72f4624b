"""What diagnostics add to a step of the language-model example, as a ratio of times.

    python benchmarks/diagnostics.py

All runs train the same transformer on the same batches, in interleaved rounds, with a directory
and its history. A second run without diagnostics shows how much the machine itself varies.
"""

import argparse
import dataclasses
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import torch

import treadle
import treadle.torch

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/language_model.py"))
FULL = {"ema": 0.9, "optimizer_fields": ["exp_avg", "exp_avg_sq"]}
SETTINGS = {
    "none": None,
    "none again": None,
    "everything": treadle.Diagnostics(**FULL),
    "defaults": treadle.Diagnostics(),
}


def make_run(size, samples, diagnostics, directory):
    treadle.seed(0)
    model = EXAMPLE["Transformer"](size).to(treadle.torch.setup())
    optimizer = torch.optim.AdamW(model.parameters(), lr=size.lr / 10)
    options = {"clip_norm": 1.0, "diagnostics": diagnostics}
    learner = treadle.torch.Learner(model, optimizer, EXAMPLE["loss_fn"], **options)
    data = EXAMPLE["make_batches"](samples, size)
    return treadle.Run(learner, data, directory=directory, sinks=[])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="the example's tiny model")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=1, help="steps in a round")
    parser.add_argument("--accumulate", type=int, default=2, help="micro-batches in a step")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    options = parser.parse_args()
    size = EXAMPLE["SMALL" if options.small else "FULL"]
    size = dataclasses.replace(size, accumulate=options.accumulate)
    samples = EXAMPLE["read_corpus"](size)["train"]
    clock = time.process_time if options.cpu_time else time.perf_counter
    names = list(SETTINGS)
    times = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        runs = {
            name: make_run(size, samples, SETTINGS[name], Path(scratch, name)) for name in names
        }
        for run in runs.values():
            run.train(1)
        for turn in range(options.rounds):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                started = clock()
                runs[name].train(options.steps)  # It waits for the device before it replies.
                times[name].append(clock() - started)
    for name, own in times.items():
        ratios = [a / b for a, b in zip(own, times["none"], strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        step = 1000 * statistics.median(own) / options.steps
        print(f"{name:12} {step:7.1f} ms a step  {median:.3f}x  (quartiles {low:.3f}, {high:.3f})")


if __name__ == "__main__":
    main()
