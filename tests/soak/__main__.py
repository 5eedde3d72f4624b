"""Kill runs with SIGKILL at random moments, and check that they end as unbroken ones do.

Two thirds of the kills are of runs with exact=True, which are relaunched on 1 to 3 processes. The
rest are of runs with the defaults. So are all those of `mesh`, which is PyTorch on four processes,
with tensor parallelism and FSDP2. Those of `repair` come during a rollback or a rewind.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.soak.moments import PHASES

REPAIRS = ("rollback", "rewind")
# The back ends that must trace or compile at every launch get fewer.
KILLS = {
    "torch": 740,
    "mesh": 40,
    "repair": 100,
    "jax": 100,
    "keras-torch": 100,
    "keras-jax": 30,
    "keras-tensorflow": 30,
}
COLUMNS = ("kills", *PHASES, *REPAIRS, "resizes", "runs", "CPU seconds")


def soak(back_end, kills, seed, epochs, folder):
    """The counts for one back end, which needs an interpreter of its own."""
    folder.mkdir()
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
        "KERAS_BACKEND": back_end.rpartition("-")[2],
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    share = ["killer", back_end, kills, seed, epochs]
    module, *arguments = ["repair", kills, seed] if back_end == "repair" else share
    command = [sys.executable, "-m", f"tests.soak.{module}", *map(str, arguments), folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(done.stderr, file=sys.stderr, flush=True)
        raise RuntimeError(f"The soak failed on {back_end}. Its runs are in {folder}.")
    counts = Counter(json.loads(done.stdout.splitlines()[-1]))
    counts["kills"] = sum(counts[phase] for phase in (*PHASES, *REPAIRS))
    return counts


def print_row(*cells):
    print(f"| {cells[0]:16} |", *(f"{cell:>11} |" for cell in cells[1:]), flush=True)


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("shares", nargs="*", metavar="BACK_END=KILLS", help=f"default: {KILLS}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=12, help="the length of each run")
    parser.add_argument("--jobs", type=int, default=2, help="back ends at once")
    options = parser.parse_args()
    shares = dict(share.split("=") for share in options.shares) or KILLS
    if unknown := shares.keys() - KILLS.keys():
        parser.error(f"{', '.join(unknown)}: the back ends are {', '.join(KILLS)}")
    folder, started, total = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic(), Counter()
    print_row("back end", *COLUMNS)
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = {
            name: pool.submit(soak, name, kills, options.seed, options.epochs, folder / name)
            for name, kills in shares.items()
        }
        for back_end, job in jobs.items():
            print_row(back_end, *(job.result()[name] for name in COLUMNS))
            total += job.result()
    print_row("all", *(total[name] for name in COLUMNS))
    print(f"Every run ended as the unbroken one did, in {time.monotonic() - started:.0f} s.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
