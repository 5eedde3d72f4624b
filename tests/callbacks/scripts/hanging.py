"""DIRECTORY WHERE HOW: the last process hangs in step 7, or near it, in the first launch only."""

import contextvars
import ctypes
import os
import sys
import threading
import time
from pathlib import Path

import safetensors

import treadle
from treadle.core.progress import made_progress

from tests.support.models import Augmented, classify, noisy

directory, where, how = Path(sys.argv[1]), *sys.argv[2:]
flag = directory.with_suffix(".flag")
hangs = not flag.exists() and int(os.getenv("RANK", 0)) == int(os.getenv("WORLD_SIZE", 1)) - 1


def hang_here(place, step):
    if not (hangs and place == where and step == 7):
        return
    flag.write_text(str(os.getpid()))
    if how == "python":
        time.sleep(1000)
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


def until_it_hangs():
    """However busy the machine is, nothing before that is a stall."""
    while not (first and flag.exists() and run.step >= 6):
        made_progress()
        time.sleep(0.05)


first, safetensors.serialize_file = not flag.exists(), write
data = treadle.Batches(Data(144), 12, micro_batch_size=3, workers=int(where == "worker"))
run, _ = noisy(directory, train=data, loss_fn=loss, exact=True, stall_timeout=1)
run.on("step")(lambda run: hang_here("handler", run.step))
run.on("checkpoint")(lambda run: None)


@run.on("start")
def begin(run):
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[until_it_hangs], daemon=True).start()


run.fit(steps=12, validate=treadle.every(steps=7), checkpoint=treadle.every(steps=5))
