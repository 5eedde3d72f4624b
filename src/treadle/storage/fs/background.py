"""Work on a second thread: one job at a time, or one again and again."""

import contextvars
import itertools
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_abandoned = contextvars.ContextVar[threading.Event]("abandoned")


class Abandoned(Exception):
    """The job was given up before it took effect."""


def check_cancelled() -> None:
    """A job calls this before each change that counts. It raises if the job was abandoned."""
    if (abandoned := _abandoned.get(None)) and abandoned.is_set():
        raise Abandoned


class BackgroundJob:
    """Runs a job while the loop goes on. Its error is raised on the loop's thread."""

    def __init__(self, name: str = "treadle-checkpoint") -> None:
        self._name = name
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None
        self._abandoned = threading.Event()

    def start(self, job: Callable[[], None]) -> None:
        self.wait()
        abandoned = self._abandoned = threading.Event()

        def run() -> None:
            _abandoned.set(abandoned)
            try:
                job()
            except BaseException as error:
                if not abandoned.is_set():
                    self.error = error

        # A daemon, so that a second Ctrl-C need not wait for a slow disk.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[run], name=self._name, daemon=True
        )
        self._thread.start()

    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def check(self) -> None:
        """Raise the error of a job that has failed."""
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def join(self, timeout: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(timeout)

    def wait(self) -> None:
        self.join()
        self.check()

    def abandon(self) -> None:
        self._abandoned.set()
        self._thread = None


def doubling(first: float, most: float) -> Callable[[], float]:
    """Pauses for `repeating`: short work is followed closely, and long work makes few requests."""
    pauses = itertools.accumulate(itertools.repeat(2.0), operator.mul, initial=first)
    return lambda: min(next(pauses), most)


@contextmanager
def repeating(pause: Callable[[], float], job: Callable[[], None]) -> Iterator[None]:
    """Call `job` after each `pause()` seconds in the block. Leaving waits for a call under way."""
    ended = threading.Event()

    def run() -> None:
        while not ended.wait(pause()):
            job()

    thread = threading.Thread(target=run, name="treadle-upkeep", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
