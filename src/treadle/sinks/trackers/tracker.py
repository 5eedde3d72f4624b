"""What the sinks for experiment trackers share."""

import contextlib
import importlib.util
from abc import ABC, abstractmethod

from treadle.sinks.sink import Sink, Stretch
from treadle.sinks.trackers.points import history_length
from treadle.storage.fs import drivers
from treadle.storage.fs.locations import Location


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
        self._directory: Location | None = None
        self._step = 0
        self._left_at: tuple[Location | None, int, int] | None = None
        self._earlier = 0
        """The history's length when this stretch began."""
        self._follows_on = self._is_starting = False

    def start(self, stretch: Stretch) -> None:
        left_at, self._left_at = self._left_at, None
        self._directory, self._step = stretch.directory, stretch.step
        self._earlier = history_length(self._directory)
        self._follows_on = left_at == (self._directory, self._step, self._earlier)
        self._is_starting = True

    def _get_ready(self) -> None:
        """Call it between `start` and the first row. Further calls do nothing."""
        is_starting, self._is_starting = self._is_starting, False
        if is_starting and not (self._follows_on and self._is_open()):
            self._open()

    def end(self) -> None:
        # The work may have ended because its store has failed.
        with contextlib.suppress(OSError), drivers.single_attempt():
            self._left_at = self._directory, self._step, history_length(self._directory)

    def _let_go(self) -> bool:
        self._left_at = None
        return True

    @abstractmethod
    def _is_open(self) -> bool:
        """Whether rows can go on from where the last stretch ended."""

    @abstractmethod
    def _open(self) -> None:
        """Find the run in the tracker, and make up what it lacks of the history."""
