"""Running folds in several processes at once.

The workers are fresh interpreters. A forked one would hang in a framework whose threads have
started, and multiprocessing's spawned one would run the user's script again from its top.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe, wait
from typing import Any

from treadle.core import signals
from treadle.core.distributed import Group
from treadle.crossval import payload
from treadle.crossval.attempt import TrainFold
from treadle.crossval.folds import Fold
from treadle.errors import StepError

_GRACE_SECONDS = 30

_PROGRAM = """\
import sys
from multiprocessing.connection import Connection
pipe = Connection(int(sys.argv[1]))
parent, sys.path[:], sys.argv[:] = pipe.recv()
from treadle.crossval.worker import serve
serve(pipe, parent)
"""


class _Worker:
    def __init__(self) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Threads that spin while they wait would take the cores from other workers.
                env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ},
            )
        self.send((os.getpid(), sys.path, sys.argv))

    def send(self, message: Any) -> None:
        # A dead worker is reported by `answer`.
        with contextlib.suppress(OSError):
            self.pipe.send(message)

    @property
    def done(self) -> bool:
        # A dead worker's own children may keep its end of the pipe open.
        return self.pipe.poll() or self.process.poll() is not None

    def answer(self, fold: Fold) -> tuple[bytes, None] | tuple[None, BaseException]:
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                return self.pipe.recv()  # type: ignore[no-any-return]
        return None, StepError(
            f"The process of fold {fold.index} died with status {self.process.wait()}. -9 usually "
            "means that memory ran out. Run again to resume, with fewer jobs if so."
        )

    def close(self, deadline: float) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(max(0.0, deadline - time.monotonic()))
        finally:
            self.process.kill()
            self.process.wait()


def run_folds(
    train_fold: TrainFold, folds: Sequence[Fold], jobs: int, keep: Callable[[Fold, bytes], None]
) -> None:
    """Give `keep` each result as it comes. At an error or a signal, other folds save and end."""
    preparation = payload.wrap(train_fold)
    waiting, requests = deque(folds), signals.Requests(Group())
    workers: list[_Worker] = []
    busy: dict[_Worker, Fold] = {}
    with requests.catching_signals():
        try:
            workers.extend(_Worker() for _ in range(min(jobs, len(folds))))
            for worker in workers:
                worker.send(preparation)
            while (waiting or busy) and requests.signal_here is None:
                for worker in workers:
                    if waiting and worker not in busy:
                        busy[worker] = waiting.popleft()
                        worker.send(busy[worker])
                wait([worker.pipe for worker in busy], timeout=0.1)
                for worker in [each for each in busy if each.done]:
                    fold = busy.pop(worker)
                    packed, error = worker.answer(fold)
                    if packed is not None:
                        keep(fold, packed)
                    elif error is not None and requests.signal_here is None:
                        raise error
        finally:
            # Always SIGTERM: a terminal has sent them Ctrl-C already, and a second would not save.
            for worker in busy:
                worker.process.terminate()
            for worker in workers:
                worker.pipe.close()
            deadline = time.monotonic() + (0 if requests.forced else _GRACE_SECONDS)
            for worker in workers:
                worker.close(deadline)
    if requests.signal_here is not None:
        signals.leave(requests.signal_here)
