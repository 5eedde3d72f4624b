"""The program of a process that runs folds for `pool`."""

import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

import cloudpickle

from treadle.core.distributed import Group
from treadle.crossval import payload
from treadle.crossval.attempt import attempt
from treadle.crossval.shared import Shared
from treadle.errors import portable


def serve(pipe: Connection, parent: int) -> None:
    """Answer each fold with `(result, None)` or `(None, error)`, until the pipe closes."""
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    train_fold = shared = None
    try:
        preparation = pipe.recv()
        while True:
            fold = pipe.recv()
            try:
                if train_fold is None or shared is None:
                    train_fold, preparation = payload.unwrap(preparation), None
                    shared = Shared(train_fold)
                answer = pickle.dumps((attempt(train_fold, fold, shared, Group()), None))
            except BaseException as error:
                answer = _failure(error)
            sys.stdout.flush()
            pipe.send_bytes(answer)
    except (EOFError, OSError, KeyboardInterrupt):
        return


def _die_with(parent: int) -> None:
    """An orphan would go on training, and hold its fold's lock against the next launch."""
    while os.getppid() == parent:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def _failure(error: BaseException) -> bytes:
    copy = portable(error, cloudpickle.dumps, "The worker's traceback")
    return bytes(cloudpickle.dumps((None, copy)))
