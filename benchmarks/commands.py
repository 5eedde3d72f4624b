"""How long the commands take on a history of a million steps: `python benchmarks/commands.py`.

The history is a real run's first row, repeated with other steps and losses.
"""

import json
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import treadle

STEPS = 1_000_000
RUNS = 1_000


def make(directory: Path, steps: int) -> Path:
    def learner(batch):
        return {"loss": 1.0, "accuracy": 0.5, "lr": 0.001}

    treadle.Run(learner, treadle.Batches([1], 1), directory=directory, sinks=[]).fit(steps=1)
    (row,) = treadle.history(directory)
    with (directory / "metrics.jsonl").open("a") as file:
        for step in range(2, steps + 1):
            noisy = {"train/loss": step**-0.2 * random.uniform(1, 2), "step": step}
            print(json.dumps(row | noisy), file=file)
    return directory


def make_many(folder: Path, history: Path) -> Path:
    """Copies of a real run, each with a rate and a loss of its own, and the same long history."""
    data, first = treadle.Batches([1], 1), folder.with_name("first")
    learner = treadle.Function(lambda batch: {"loss": 1.0}, eval_fn=lambda batch: {"loss": 1.0})
    treadle.Run(learner, data, data, directory=first, sinks=[]).fit(steps=1)
    status = json.loads((first / "run.json").read_text())
    for index in range(RUNS):
        run = shutil.copytree(first, folder / f"group-{index % 10}" / f"run-{index}")
        (run / "metrics.jsonl").unlink()
        (run / "metrics.jsonl").hardlink_to(history)
        own = {"config": {"lr": random.random()}, "metrics": {"valid/loss": random.random()}}
        # A run that was killed has its latest values only in the history.
        own["status"] = "finished" if index % 2 else "running"
        (run / "run.json").write_text(json.dumps(status | own))
    return folder


def processor_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def measure(label: str, *arguments: object) -> None:
    started, before = time.perf_counter(), processor_seconds()
    command = [sys.executable, "-m", "treadle", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    clock, processor = time.perf_counter() - started, processor_seconds() - before
    print(f"{label:<26}{clock:6.2f} s by the clock, {processor:6.2f} s of processor", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        short, long = make(Path(scratch, "short"), 1), make(Path(scratch, "long"), STEPS)
        page = Path(sys.argv[1] if sys.argv[1:] else Path(scratch, "report.html"))
        measure("verify, one step", "verify", short)
        measure("diff, one step", "diff", short, short)
        measure("status, a million steps", "status", long)
        many = make_many(Path(scratch, "many"), long / "metrics.jsonl")
        measure("table, 1,000 such runs", "table", many)
        measure("report, a million steps", "report", long, "-o", page)
        print(f"The page has {page.stat().st_size / 1e6:.1f} MB.")
