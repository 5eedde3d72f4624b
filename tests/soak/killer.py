"""One back end's share: `python -m tests.soak.killer BACK_END KILLS SEED EPOCHS FOLDER`.

This process imports the framework and computes nothing, so that launches can be forked from it.
It prints its counts as JSON.
"""

import gc
import importlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import treadle
from treadle.core import frameworks

from tests.soak import job
from tests.soak.moments import PHASES, Moment, Watch
from tests.support.processes import TIMEOUT, free_port

_IMPORTS = {
    "torch": ["torch._dynamo", "treadle.torch"],
    "mesh": [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "treadle.torch",
    ],
    "jax": ["optax", "treadle.jax"],
    "keras-torch": ["torch._dynamo", "treadle.keras.on_torch"],
    "keras-jax": ["treadle.keras.on_jax"],
    "keras-tensorflow": ["treadle.keras.on_tensorflow"],
}
# The manifest's other fields hold times, counts of launches and the save's random name.
_COMPARED = ("step", "epoch", "weights", "learner", "fit", "tracked", "files")

_fork = multiprocessing.get_context("fork")


class Killer:
    def __init__(self, back_end, seed, epochs, folder):
        self.framework = back_end.partition("-")[0]
        self.sizes = [1] if back_end == "keras-tensorflow" else [1, 1, 2, 2, 3]
        self.plain_size = 4 if back_end == "mesh" else 1
        self.random = random.Random(f"{seed}:{back_end}")
        self.epochs, self.folder = epochs, folder
        self.landed, self.counts = Counter(), Counter()

    def soak(self, kills, *, exact):
        """Kill run after run, `kills` times in all, and compare each with an unbroken one."""
        unbroken = self.folder / f"unbroken-{'exact' if exact else 'plain'}"
        self.launch(unbroken, exact, self.plain_size, None)
        wanted = self.landed.total() + kills
        while self.landed.total() < wanted:
            directory = self.folder / f"killed-{self.counts['runs']}"
            finished, before = False, None
            while not finished:
                size = self.random.choice(self.sizes) if exact else self.plain_size
                self.counts["resizes"] += before not in (None, size)
                moment = self.next_moment() if self.landed.total() < wanted else None
                finished, before = self.launch(directory, exact, size, moment), size
            assert_same(directory, unbroken)
            shutil.rmtree(directory)
            self.counts["runs"] += 1

    def next_moment(self):
        """Each phase is first hit with no delay, which cannot miss it."""
        if missing := [phase for phase in PHASES if not self.landed[phase]]:
            return Moment.draw(self.random, self.random.choice(missing), delayed=False)
        phase = self.random.choice(PHASES)
        return Moment.draw(self.random, phase, delayed=self.random.random() < 0.6)

    def launch(self, directory, exact, size, moment):
        """Launch the job, kill it if the moment comes, and say whether it finished instead."""
        watch, log = Watch(moment), self.folder / "launch.log"
        log.write_text(f"{directory.name} on {size}, to be killed at {moment}\n")
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        processes = [
            _fork.Process(
                target=self.work, args=(directory, exact, {**shared, "RANK": rank}, watch, log)
            )
            for rank in range(size)
        ]
        victim, grace = self.random.choice(processes), self.random.choice([0, 0.005, 0.05])
        try:
            for process in processes:
                process.start()
            ready = wait([watch.reached, *(process.sentinel for process in processes)], TIMEOUT)
            assert ready, f"The launch hangs: {log.read_text()}"
            if watch.reached in ready:
                time.sleep(moment.delay)
                victim.kill()
                victim.join()
                phase = watch.landed()
                # As under a launcher, the others live on for a moment.
                time.sleep(grace * (size > 1))
                if victim.exitcode == -signal.SIGKILL:
                    self.landed.update([phase] if phase else [])
                    return False
                assert victim.exitcode == 0, f"The launch failed: {log.read_text()}"
                return False
            for process in processes:
                process.join(TIMEOUT)
                assert process.exitcode == 0, f"The launch failed: {log.read_text()}"
            return True
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()

    def work(self, directory, exact, environment, watch, log):
        for descriptor in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
        os.environ.update({name: str(value) for name, value in environment.items()})
        # A kill must never leave anything to warn of, such as a damaged checkpoint.
        warnings.simplefilter("error", treadle.TreadleWarning)
        if environment["RANK"]:
            watch = Watch(None)
        watch.begin(directory)
        job.fit(self.framework, directory, exact=exact, epochs=self.epochs, mark=watch.mark)
        watch.end()


def outcome(directory):
    """All that must not depend on kills: the history, which files there are, and each state."""
    paths = (path.relative_to(directory) for path in directory.rglob("*"))
    found = {
        "files": sorted(str(path) for path in paths if path.parts[0] != "dropped"),
        "best": json.loads((directory / "run.json").read_text())["best"],
    }
    for number, row in enumerate(treadle.history(directory), 1):
        found[f"row {number}"] = {k: v for k, v in row.items() if not k.startswith("time/")}
    for checkpoint in (directory / "checkpoints").iterdir():
        fields = json.loads((checkpoint / "manifest.json").read_text())
        found |= {f"{name} of {checkpoint.name}": fields[name] for name in _COMPARED}
        for path in checkpoint.glob("*.safetensors"):
            found[f"{path.name} of {checkpoint.name}"] = path.read_bytes()
    return found


def assert_same(directory, unbroken):
    found, expected = outcome(directory), outcome(unbroken)
    for name in expected | found:
        assert found.get(name) == expected.get(name), (
            f"{directory} and {unbroken} differ in {name}:\n{found.get(name)}\n{expected.get(name)}"
        )


def main(back_end, kills, seed, epochs, folder):
    for name in _IMPORTS[back_end]:
        importlib.import_module(name)
    for name in ("filelock", "importlib.metadata", "treadle._api"):
        importlib.import_module(name)
    frameworks.loaded()
    # The collector would otherwise copy every page of this process into each launch.
    gc.freeze()
    killer = Killer(back_end, seed, int(epochs), Path(folder))
    plain = int(kills) if back_end == "mesh" else int(kills) // 3
    if exact := int(kills) - plain:
        killer.soak(exact, exact=True)
    killer.soak(plain, exact=False)
    seconds = round(sum(os.times()[:4]))
    print(json.dumps({**killer.landed, **killer.counts, "CPU seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
