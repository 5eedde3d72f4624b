"""What the sinks for experiment trackers share."""

import contextlib
import importlib.util
from abc import ABC, abstractmethod

from treadle.addresses import Place
from treadle.sinks.points import history_length
from treadle.sinks.sink import Sink, Stretch
from treadle.storage import drivers


def require(sink: str, module: str, extra: str) -> None:
    """Raise unless `module` is installed. It is not imported, which can take seconds."""
    spec = importlib.util.find_spec(module)
    # A folder of logs with the library's name passes for a package, but has no origin.
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(
            f"treadle.{sink} needs {module}. Install Treadle with its `{extra}` extra.", name=module
        )


class Tracker(Sink, ABC):
    """Opens once for all the stretches that follow on from each other.

    A subclass keeps `_step` at the step of the last row that it was given.
    """

    def __init__(self) -> None:
        self._directory: Place | None = None
        self._step = 0
        self._left_at: tuple[Place | None, int, int] | None = None

    def start(self, stretch: Stretch) -> None:
        left_at, self._left_at = self._left_at, None
        self._directory, self._step = stretch.directory, stretch.step
        if left_at != self._place() or not self._is_open():
            self._open()

    def end(self) -> None:
        # The work may have ended because its store has failed.
        with contextlib.suppress(OSError), drivers.briefly():
            self._left_at = self._place()

    def _let_go(self) -> bool:
        self._left_at = None
        return True

    def _place(self) -> tuple[Place | None, int, int]:
        return self._directory, self._step, history_length(self._directory)

    @abstractmethod
    def _is_open(self) -> bool:
        """Whether rows can go on from where the last stretch ended."""

    @abstractmethod
    def _open(self) -> None:
        """Find the run in the tracker, and make up what it lacks of the history."""
