"""When a launch is killed, and what it was doing then.

A moment is a place in the launch's own work and a delay after it, so that short phases are hit
on a machine of any speed. The places are the loading of samples and the operations on files.
"""

import mmap
import multiprocessing
import os
import sys
import threading
from dataclasses import dataclass

# The places that a launch may pass in each phase before it is killed, and the longest delay.
_REACH = {
    "start-up": (10, 0.2),
    "step": (60, 0.02),
    "validation": (12, 0.005),
    "save": (30, 0.005),
    "clean-up": (10, 0.001),
}
PHASES = tuple(_REACH)

FILE_EVENTS = frozenset(("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate"))
_LOOP, _WRITER = 0, 1
_NOTHING = len(PHASES)


@dataclass(frozen=True)
class Moment:
    """With no `delay`, the launch waits at the place for its kill."""

    phase: str
    place: int
    delay: float

    @classmethod
    def draw(cls, random, phase, *, delayed):
        places, longest = _REACH[phase]
        return cls(phase, random.randrange(places), delayed * longest * 100 ** -random.random())


class Watch:
    """Made before the fork. The launch writes its phase into memory that outlives it."""

    def __init__(self, moment):
        self.reached, self._tell = multiprocessing.Pipe(duplex=False)
        self._moment = moment
        self._passed = 0
        self._phases = mmap.mmap(-1, 2)
        self._phases[:] = bytes([PHASES.index("start-up"), _NOTHING])

    def landed(self):
        """The phase of a dead launch, or None if its work was over.

        A save goes on beside the loop. A kill that hits both counts once, for the one it aimed at.
        """
        hit = [PHASES[self._phases[i]] for i in (_WRITER, _LOOP) if self._phases[i] != _NOTHING]
        return self._moment.phase if self._moment.phase in hit else next(iter(hit), None)

    def begin(self, directory):
        self._directory = str(directory)
        sys.addaudithook(self._audit)
        self.mark("start-up")

    def end(self):
        self._phases[:] = bytes([_NOTHING, _NOTHING])

    def mark(self, phase, thread=_LOOP):
        self._phases[thread] = PHASES.index(phase)
        if self._moment is not None and phase == self._moment.phase:
            self._passed += 1
            if self._passed == self._moment.place + 1:
                self._tell.send_bytes(b"now")
                if not self._moment.delay:
                    threading.Event().wait()

    def _audit(self, event, arguments):
        if event not in FILE_EVENTS or isinstance(arguments[0], int):
            return
        path = os.fsdecode(arguments[0])
        # A folder's files are deleted by their bare names.
        if os.path.isabs(path) and not path.startswith(self._directory):
            return
        name = os.path.basename(path)
        if threading.current_thread() is threading.main_thread():
            if self._phases[_LOOP] == PHASES.index("start-up"):
                self.mark("start-up")
        elif "run.json" in name:
            # The status is the last thing that a save writes.
            self.mark("save", _WRITER)
            if event == "os.rename":
                self._phases[_WRITER] = _NOTHING
        else:
            begins = event == "os.rename" and name.startswith("step-")
            cleaning = begins or self._phases[_WRITER] == PHASES.index("clean-up")
            self.mark("clean-up" if cleaning else "save", _WRITER)
