"""`recorder.py DISK OUTPUT`: a run whose every change to files, and every `fsync`, is recorded.

Before each, it notes what every file and folder may hold after a power cut: what it held when it
was last synced, or anything that it has held since. A new one may be empty.
"""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import treadle
import treadle.torch

LAST_STEP = 4
RUN, OWN = "new/parents/run", "other/parents/own"


def launch(disk, **options):
    """Its base, once frozen, is large enough for a file of its own."""
    model = torch.nn.Linear(1, 1)
    torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
    model.base = torch.nn.Parameter(torch.ones(1 << 14))
    optimizer = torch.optim.SGD([model.weight, model.bias], 0.1, momentum=0.9)
    learner = treadle.torch.Learner(model, optimizer, lambda model, x: model(x).square().mean())
    data = treadle.Batches(np.ones((4, 1), np.float32), 2)
    options = {"directory": disk / RUN, **options}
    return treadle.Run(learner, data, keep=1, sinks=[], **options), model


class Recorder:
    """Files and folders go by their inodes. A folder's content maps names to those."""

    def __init__(self, disk):
        self.disk, self.root = disk, disk.stat().st_ino
        self.possible, self.moments, self.promised = {}, [], {}
        self._looking = False

    def _look(self, path):
        inode = path.stat().st_ino
        if inode not in self.possible:
            # Held open, so that no later file gets the same number.
            os.open(path, os.O_RDONLY)
            self.possible[inode] = ({} if path.is_dir() else b"",)
        now = (
            {e.name: self._look(e) for e in path.iterdir()} if path.is_dir() else path.read_bytes()
        )
        if now != self.possible[inode][-1]:
            self.possible[inode] += (now,)
        return inode

    def note(self, what):
        if not self._looking:
            self._looking = True
            self._look(self.disk)
            self.moments.append((what, dict(self.possible), dict(self.promised)))
            self._looking = False

    def audit(self, event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate"):
            self.note(f"{event} {arguments[0]}")

    def wrap(self, sync):
        def recorded(descriptor):
            self.note(f"fsync {os.readlink(f'/proc/self/fd/{descriptor}')}")
            sync(descriptor)
            if (inode := os.fstat(descriptor).st_ino) in self.possible:
                self.possible[inode] = self.possible[inode][-1:]

        return recorded


def main(disk, output):
    recorder = Recorder(disk)
    launch(disk, directory=None)[0].train(1)  # All that is imported late is imported now.
    sys.addaudithook(recorder.audit)
    os.fsync, os.fdatasync = recorder.wrap(os.fsync), recorder.wrap(os.fdatasync)
    run, model = launch(disk)
    run.train(1)
    recorder.promised[RUN] = run.checkpoint().step
    run.train(1)
    model.base.requires_grad_(False)
    recorder.promised[RUN] = run.checkpoint().step
    # The next save makes another frozen file, and its clean-up deletes the first.
    run.train(1)
    model.base.data += 1
    for _ in range(2):
        recorder.promised[RUN] = run.checkpoint().step
    for _ in range(2):
        recorder.promised[OWN] = run.checkpoint(disk / OWN).step
    recorder.note("the end")
    output.write_bytes(pickle.dumps((recorder.root, recorder.moments)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
