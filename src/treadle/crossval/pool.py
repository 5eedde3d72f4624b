"""Running folds in several processes at once.

The workers are fresh interpreters. A forked one would hang in a framework whose threads have
started, and multiprocessing's spawned one would run the user's script again from its top.
"""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection, Pipe, wait
from types import ModuleType
from typing import Any, cast

import cloudpickle

from treadle.core import frameworks, signals
from treadle.core.distributed import Group
from treadle.crossval.folds import Fold, FoldRunner, TrainFold
from treadle.errors import StepError, UsageError
from treadle.errors.redaction import redact_error

_GRACE_SECONDS = 30
_ADVICE = "Make that object inside train_fold, or use jobs=1."
_Payload = tuple[bytes, bytes]
"""The frameworks' global settings, and `train_fold`."""

_PROGRAM = """\
import sys
from multiprocessing.connection import Connection
pipe = Connection(int(sys.argv[1]))
parent, sys.path[:], sys.argv[:] = pipe.recv()
from treadle.crossval.pool import serve
serve(pipe, parent)
"""


class _FoldWorker:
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

    def answer(self, fold: Fold) -> bytes | BaseException:
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                return self.pipe.recv()  # type: ignore[no-any-return]
        return StepError(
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
    payload = _to_payload(train_fold)
    waiting, flags = deque(folds), signals.StopFlags(Group())
    workers: list[_FoldWorker] = []
    busy: dict[_FoldWorker, Fold] = {}
    with flags.catching_signals():
        try:
            workers.extend(_FoldWorker() for _ in range(min(jobs, len(folds))))
            for worker in workers:
                worker.send(payload)
            while (waiting or busy) and flags.signal_here is None:
                for worker in workers:
                    if waiting and worker not in busy:
                        busy[worker] = waiting.popleft()
                        worker.send(busy[worker])
                wait([worker.pipe for worker in busy], timeout=0.1)
                for worker in [each for each in busy if each.done]:
                    fold = busy.pop(worker)
                    if isinstance(answer := worker.answer(fold), bytes):
                        keep(fold, answer)
                    elif flags.signal_here is None:
                        raise answer
        finally:
            # Always SIGTERM: a terminal has sent them Ctrl-C already, and a second would not save.
            for worker in busy:
                worker.process.terminate()
            for worker in workers:
                worker.pipe.close()
            deadline = time.monotonic() + (0 if flags.forced else _GRACE_SECONDS)
            for worker in workers:
                worker.close(deadline)
    if flags.signal_here is not None:
        signals.leave(flags.signal_here)


def _to_payload(train_fold: TrainFold) -> _Payload:
    settings = {each.NAME: each.global_settings() for each in frameworks.loaded()}
    with ExitStack() as stack:
        if (module := _unimportable_module(train_fold)) is not None:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return pickle.dumps(settings), cloudpickle.dumps(train_fold)
        except (pickle.PicklingError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"train_fold uses something that cannot be sent to another process: {error}. "
                f"{_ADVICE}"
            ) from error


def _from_payload(payload: _Payload) -> TrainFold:
    # The settings come first: without JAX's x64, arrays would be narrowed as they are read.
    # This also imports the same frameworks, so that they get seeded too.
    for name, values in pickle.loads(payload[0]).items():
        frameworks.named(name).apply_global_settings(values)
    try:
        return cast(TrainFold, pickle.loads(payload[1]))
    except Exception as error:
        raise UsageError(
            f"train_fold uses something that another process could not load: {error!r}. {_ADVICE}"
        ) from error


def _unimportable_module(fn: Any) -> ModuleType | None:
    """The function's module, if it was loaded from a path of its own, as pytest loads tests."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__module__", None) or "__main__"
    if name == "__main__" or name in cloudpickle.list_registry_pickle_by_value():
        return None
    return None if PathFinder.find_spec(name.partition(".")[0]) else sys.modules.get(name)


def serve(pipe: Connection, parent: int) -> None:
    """A worker's program. It answers each fold with its packed result, or an error."""
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    runner = None
    try:
        payload = pipe.recv()
        while True:
            fold = pipe.recv()
            try:
                if runner is None:
                    train_fold, payload = _from_payload(payload), None
                    runner = FoldRunner(train_fold, Group())
                answer = pickle.dumps(runner.run(fold))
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
    """A copy of the error for the parent, with the traceback as a note."""
    try:
        copy: BaseException = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"The worker's traceback:\n{''.join(traceback.format_exception(error))}")
    redact_error(copy)
    return bytes(cloudpickle.dumps(copy))
