"""Worker processes that load data ahead of the loop."""

import contextlib
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any

from treadle import frameworks
from treadle.errors import StepError, portable
from treadle.stopping import SIGNALS

PREFETCH = 2
"""The tasks that each worker is given ahead."""

_GRACE_SECONDS = 0.5


class Workers:
    """Processes that each apply `fn` to their tasks, and answer in order."""

    def __init__(self, count: int, fn: Callable[[Any], Any]) -> None:
        # Forking lets datasets hold closures and share memory, but is unsafe on macOS.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []
        # Workers ignore SIGTERM, so this must run before multiprocessing's own clean-up at exit.
        self.close = Finalize(self, _shut_down, (self._pipes, self._processes), exitpriority=10)
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, fn, os.getpid()), daemon=True)
            with warnings.catch_warnings():
                # JAX warns of every fork. Its adapter keeps a worker from needing its threads.
                warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
                process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def submit(self, worker: int, task: Any) -> None:
        # A dead worker is reported by `result`, when its answer is needed.
        with contextlib.suppress(OSError):
            self._pipes[worker].send((task,))

    def result(self, worker: int) -> Any:
        """The answer to the worker's oldest task. An error there is raised here."""
        pipe, process = self._pipes[worker], self._processes[worker]
        try:
            if pipe not in wait([pipe, process.sentinel]):
                raise EOFError
            value, error = pipe.recv()
        except (EOFError, OSError) as cause:
            process.join(_GRACE_SECONDS)
            if process.exitcode is None:
                raise
            raise StepError(
                f"A loader worker died with status {process.exitcode}. -9 usually means that "
                "memory ran out. Use fewer workers, or workers=0 to see the cause."
            ) from cause
        if error is not None:
            raise error
        return value


def _shut_down(pipes: list[Connection], processes: list[BaseProcess]) -> None:
    for pipe in pipes:
        with contextlib.suppress(OSError):
            pipe.send(None)
    deadline = time.monotonic() + _GRACE_SECONDS
    for pipe, process in zip(pipes, processes, strict=True):
        process.join(max(0.0, deadline - time.monotonic()))
        process.kill()
        process.join()
        pipe.close()


def _serve(pipe: Connection, fn: Callable[[Any], Any], parent: int) -> None:
    # Signals often go to the whole process group, and the loop needs its workers to end the step.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_send_all, args=(pipe, answers), daemon=True).start()
    with frameworks.one_thread(), contextlib.suppress(EOFError, OSError):
        while os.getppid() == parent:
            if not pipe.poll(0.2):
                continue
            message = pipe.recv()
            if message is None:
                return
            answers.put(_answer(fn, *message))


def _send_all(pipe: Connection, answers: "queue.SimpleQueue[bytes]") -> None:
    """Write on a thread of its own, so that loading goes on while the pipe is full."""
    with contextlib.suppress(OSError):
        while True:
            pipe.send_bytes(answers.get())


def _answer(fn: Callable[[Any], Any], task: Any) -> bytes:
    try:
        return bytes(ForkingPickler.dumps((fn(task), None)))
    except Exception as error:
        return pickle.dumps(
            (None, portable(error, pickle.dumps, "It was raised in a loader worker"))
        )
