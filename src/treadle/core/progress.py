"""Signs that a run moves, for whoever watches it for a stall."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar


class Stalled(SystemExit):
    """Raised where the run stands still. An `except Exception` in the script lets it pass."""


class Progress:
    """Counts the signs from one thread, and from the jobs that it starts."""

    def __init__(self) -> None:
        self.count = 0
        self.gauges: dict[Callable[[], object], object] = {}
        """Each with its last reading."""

    def read(self) -> int:
        """The count, which goes up if a gauge has moved."""
        for gauge, before in self.gauges.copy().items():
            with suppress(OSError):
                if (now := gauge()) != before and gauge in self.gauges:
                    self.gauges[gauge], self.count = now, self.count + 1
        return self.count


watched: ContextVar[Progress | None] = ContextVar("treadle_progress", default=None)


def made_progress() -> None:
    if (progress := watched.get()) is not None:
        progress.count += 1


@contextmanager
def measured_by(gauge: Callable[[], object]) -> Iterator[None]:
    """Around one long call, which moves for as long as `gauge` gives new values."""
    progress = watched.get() or Progress()
    progress.gauges[gauge] = None
    try:
        yield
    finally:
        del progress.gauges[gauge]
        progress.count += 1
