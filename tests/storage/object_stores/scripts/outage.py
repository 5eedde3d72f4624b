"""SCENARIO ARGUMENT: trains in a store that goes out. A scenario is a function of this file."""

import json
import os
import sys
import tempfile

import fsspec

from treadle import Keep, StorageError, every
from treadle.storage.fs import drivers
from treadle.storage.rundir import backlog

from tests.support.stores import Strict, summing

RUN = "strict://run"


def out(operation, path):
    raise ConnectionError("no route")


def switch_at(run, step, before, **seconds):
    @run.on("step", once=step)
    def switch(run):
        Strict.before = staticmethod(before)
        fsspec.config.conf["treadle"] = seconds


def signal(number):
    run, _ = summing(RUN)
    switch_at(run, 2, out, timeout=0.5)
    run.on("step", once=5)(lambda run: os.kill(os.getpid(), int(number)))
    run.fit(steps=8, checkpoint=every(steps=2))


def at_the_start(number):
    def told(code, text):
        warn(code, text)
        if not sent:
            sent.append(os.kill(os.getpid(), int(number)))

    run, _ = summing(RUN)
    run.train(5)
    warn, drivers.warn, sent = drivers.warn, told, []
    Strict.before, fsspec.config.conf["treadle"] = staticmethod(out), {"timeout": 0.5}
    run.train(1)


def shards(env):
    from torch.distributed.fsdp import fully_shard

    import treadle.torch

    from tests.support.models import network, noisy

    os.environ.update(json.loads(env))
    treadle.torch.setup()
    run, _ = noisy(RUN, model=fully_shard(network()), valid=None, keep=Keep(1, every=3))
    # Only the second machine is cut off at first.
    if not run.is_main:
        switch_at(run, 2, out)
        switch_at(run, 5, lambda operation, path: None)
    run.fit(steps=6, checkpoint=every(steps=1))
    switch_at(run, 7, out)
    switch_at(run, 13, out, outage=1e-9)
    try:
        run.fit(steps=30)
    except StorageError as error:
        print(error)


if __name__ == "__main__":
    tempfile.tempdir = None
    drivers._PAUSES, backlog._PAUSES_PER_TIMEOUT = (0.001,) * 5, 1000
    globals()[sys.argv[1]](sys.argv[2])
