"""Kills during a rollback and during a rewind: `python -m tests.soak.repair KILLS SEED FOLDER`.

A launch kills itself at a random place once it has begun to go back. The places are the operations
on files and the passes. It prints its counts as JSON.
"""

import gc
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import torch._dynamo  # noqa: F401 (Each launch would import it.)

import treadle
import treadle.torch
from treadle.storage.rundir.directory import RunDirectory
from treadle.storage.rundir.journal import read_journal
from treadle.storage.rundir.rewind import rewind

from tests.soak.moments import FILE_EVENTS
from tests.support.compare import assert_same_run
from tests.support.processes import TIMEOUT, free_port
from tests.support.spiky import BATCH, spiky, squared_error

POISONED, SKIPPED_BY_HAND = (41, 42, 43), (55, 56)
# About as many places as each has.
PLACES = {"rollback": 150, "rewind": 150}

_fork = multiprocessing.get_context("fork")


class Fuse(treadle.Sink):
    """Once lit, it kills the process at the given place."""

    def __init__(self, place):
        self._place, self._passed, self.is_lit = place, itertools.count(), False
        sys.addaudithook(lambda event, _: event in FILE_EVENTS and self.burn())

    def note(self, text):
        self.is_lit = "Going back" in text or (self.is_lit and "by Rollback" not in text)

    def burn(self):
        if self.is_lit and next(self._passed) == self._place:
            os.kill(os.getpid(), signal.SIGKILL)


def train(directory, place, environment):
    def batches(data):
        return treadle.Batches(data, BATCH, micro_batch_size=BATCH // 2, shuffle=False)

    def loss_fn(model, batch):
        fuse.burn()
        return squared_error(model, batch)

    os.environ.update({name: str(value) for name, value in environment.items()})
    warnings.simplefilter("error", treadle.TreadleWarning)
    treadle.torch.setup()
    fuse = Fuse(place)
    options = {"exact": True, "keep": treadle.Keep(1, every=50), "sinks": [fuse]}
    run, _ = spiky(directory, POISONED, train=batches, loss_fn=loss_fn, **options)
    run.fit(
        steps=80,
        validate=treadle.every(steps=7),
        checkpoint=treadle.every(steps=9),
        best=treadle.minimize("valid/loss"),
        recover=treadle.Rollback(),
    )


def go_back(directory, place, environment):
    Fuse(place).is_lit = True
    rewind(RunDirectory(directory), 70, SKIPPED_BY_HAND)


def launch(work, directory, place=None, size=1):
    """Say whether it was killed."""
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    processes = [
        _fork.Process(target=work, args=(directory, place, {**shared, "RANK": rank}))
        for rank in range(size)
    ]
    for process in processes:
        process.start()
    assert wait([processes[0].sentinel], TIMEOUT), f"The launch in {directory} hangs."
    for process in processes:
        process.join(0 if processes[0].exitcode else TIMEOUT)
        process.kill()
        process.join()
    assert processes[0].exitcode in (0, -signal.SIGKILL), f"The launch in {directory} failed."
    return bool(processes[0].exitcode)


def main(kills, seed, folder):
    gc.freeze()
    draw, counts, whole = random.Random(seed), Counter(), Path(folder, "whole")
    for work in (train, go_back, train):
        launch(work, whole)
    assert [(each.step, each.last) for each in read_journal(whole)] == [(41, 43), (55, 56)]
    while counts["rollback"] + counts["rewind"] < int(kills):
        directory = Path(folder, f"killed-{counts['runs']}")
        for phase, work in (("rollback", train), ("rewind", go_back)):
            for _ in range(3):
                size = draw.choice([1, 1, 2]) if work is train else 1
                counts[phase] += launch(work, directory, draw.randrange(PLACES[phase]), size)
            launch(work, directory)
        launch(train, directory)
        assert_same_run(directory, whole)
        assert read_journal(directory) == read_journal(whole)
        shutil.rmtree(directory)
        counts["runs"] += 1
    print(json.dumps({**counts, "CPU seconds": round(sum(os.times()[:4]))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
