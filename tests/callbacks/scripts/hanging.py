"""DIRECTORY WHERE HOW: the last process hangs in step 7, or near it, in the first launch only."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import safetensors

import treadle
from treadle.core import monitor

from tests.support.models import Augmented, classify, noisy
from tests.support.processes import wait_until

directory, where, how = Path(sys.argv[1]), *sys.argv[2:]
flag, sixth_step = directory.with_suffix(".flag"), directory.with_suffix(".sixth")
hangs = not flag.exists() and int(os.getenv("RANK", 0)) == int(os.getenv("WORLD_SIZE", 1)) - 1


class Paused(subprocess.Popen):
    """The monitor is the clock. It stands until the hang, so a busy machine makes no stall."""

    def __init__(self, command, **options):
        super().__init__(command, **options)
        if monitor.__file__ in command:
            self.send_signal(signal.SIGSTOP)
            directory.with_suffix(f".clock{os.getenv('RANK', 0)}").write_text(str(self.pid))


def hang_here(place, step):
    if not (hangs and place == where and step == 7):
        return
    if place == "worker":
        wait_until(sixth_step.exists)
    flag.write_text(str(os.getpid()))
    for clock in directory.parent.glob(f"{directory.name}.clock*"):
        os.kill(int(clock.read_text()), signal.SIGCONT)
    if how == "python":
        print(time.sleep(1000), "a key")
    # A mutex that is locked twice. `PyDLL` keeps the GIL meanwhile.
    libc, mutex = (ctypes.PyDLL if how == "gil" else ctypes.CDLL)(None), (ctypes.c_long * 8)()
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


class Data(Augmented):
    def __getitem__(self, index):
        if "run" in globals():
            hang_here("worker", run.step + 1)
        return super().__getitem__(index)


def loss(model, batch):
    result = classify(model, batch)
    hang_here("loss" if model.training else "validation", run.step + model.training)
    return result


def write(*arguments, write=safetensors.serialize_file, **options):
    hang_here("save", 7 if run.step >= 10 else 0)
    write(*arguments, **options)


subprocess.Popen, safetensors.serialize_file = Paused, write
data = treadle.Batches(Data(144), 12, micro_batch_size=3, workers=int(where == "worker"))
run, _ = noisy(directory, train=data, loss_fn=loss, exact=True, stall_timeout=1)
run.on("step")(lambda run: hang_here("handler", run.step))
run.on("checkpoint")(lambda run: None)
run.on("step")(lambda run: sixth_step.touch() if run.step == 6 else None)
run.fit(steps=12, validate=treadle.every(steps=7), checkpoint=treadle.every(steps=5))
