"""The language-model example at a middling size, and a seeded schedule of what goes wrong in it."""

import os
import random
import signal
import time
from pathlib import Path

import torch

from examples import language_model as example

STEPS = int(os.environ.get("GOODPUT_STEPS", 1000))
SIZE = example.Size(64, 2, 64, 32, 16, bytes_per_file=4000, steps=STEPS, warm_up=30, lr=5e-3)
STEPS_PER_SAVE = STEPS // 10
STALL_SECONDS = 10
POISONED_STEPS = 20
SAMPLES_THAT_FIT = SIZE.micro_batch_size // 2


def schedule(seed):
    """By step, its fault. Each comes in a stretch of its own, so that its cost can be told."""
    draw, kinds = random.Random(seed), ["kill", "kill", "kill", "hang", "memory", "poison"]
    draw.shuffle(kinds)
    length = STEPS // (len(kinds) + 2)
    return {n * length + draw.randrange(length // 2): kind for n, kind in enumerate(kinds, 1)}


class Faults:
    """Stands before each training pass. Process 1 is the one that dies, hangs and runs out."""

    def __init__(self, folder, seed):
        self._folder, self._rank = Path(folder), int(os.environ["RANK"])
        self._schedule = {} if seed == "none" else schedule(int(seed))
        self._first = {kind: step for step, kind in self._schedule.items()}

    def before_pass(self, step, batch):
        """Returns the batch to train on."""
        if self._rank == 0:
            with (self._folder / "passes.log").open("a") as log:
                print(step, time.time(), file=log)
        kind, seen = self._schedule.get(step), self._folder / f"fault-{step}"
        if self._rank == 1 and kind in ("kill", "hang") and not seen.exists():
            seen.touch()
            os.kill(os.getpid(), signal.SIGKILL) if kind == "kill" else time.sleep(3600)
        is_short = self._rank == 1 and step >= self._first.get("memory", STEPS + 1)
        if is_short and len(batch["labels"]) > SAMPLES_THAT_FIT:
            raise torch.OutOfMemoryError("CUDA out of memory: another program has taken half.")
        if 0 <= step - self._first.get("poison", STEPS + 1) < POISONED_STEPS:
            shape, generator = batch["labels"].shape, torch.Generator().manual_seed(step)
            noise = torch.randint(256, shape, generator=generator)
            return {**batch, "input_ids": noise, "labels": noise}
        return batch
