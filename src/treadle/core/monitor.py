"""A small process that keeps time for a run, and ends it if none of its threads can.

C code that holds the GIL stops every thread. `faulthandler`'s own timer would get past that, but
it runs on while a process is suspended, and knows nothing of workers. This file is run by its
path, and imports only the standard library.
"""

import faulthandler
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

STARTING, COMPILING, LOCKED = 1, 2, 4
"""The bits of the byte with which a run answers a tick."""

_GRACE_SECONDS = 3.0
_LEAST_SECONDS_TO_START = 10.0
_SECONDS_TO_SHOW = 0.2


def extra_seconds(timeout: float, answer: int) -> float:
    """How much longer than the timeout a run may stand still, for work that is done only once."""
    to_start = max(timeout, _LEAST_SECONDS_TO_START) if answer & STARTING else 0.0
    return max(to_start, 9 * timeout if answer & COMPILING else 0.0)


def show_stacks_on_signal(underneath: Callable[..., Any] | signal.Handlers | None = None) -> None:
    """Have this process, and its forks, answer `show_stacks`.

    Any other process ignores SIGURG. `underneath` is the handler once `faulthandler` lets go of it.
    """
    if sys.platform != "win32":
        faulthandler.unregister(signal.SIGURG)
        if underneath is not None:
            signal.signal(signal.SIGURG, underneath)
        faulthandler.register(signal.SIGURG, file=2)


def show_stacks(pid: int, title: str) -> None:
    with suppress(OSError):
        os.write(2, f"\n{title} (pid {pid}):\n".encode())
        os.kill(pid, signal.SIGURG)
        # So that its lines come before the next one's, and before its death on a busy machine.
        for _ in range(10):
            time.sleep(_SECONDS_TO_SHOW)
            if _status(pid)[:1] != [b"R"]:
                break


def descendants(pid: int, *, only_workers: bool = False) -> list[int]:
    """On Linux, the workers below a process, and all that those have started.

    A worker is a fork, or comes from `multiprocessing`. A tracker's uploader, for one, is neither.
    """
    children: dict[int, list[int]] = {}
    for each in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        if status := _status(each):
            children.setdefault(int(status[1]), []).append(each)
    own = _read(pid, "cmdline")

    def is_worker(each: int) -> bool:
        command = _read(each, "cmdline")
        started = (b"multiprocessing.spawn", b"multiprocessing.forkserver")
        return command == own or any(name in command for name in started)

    found = [*filter(is_worker, children.get(pid, ()))]
    for each in found:
        found += children.get(each, ())
    return [*filter(is_worker, found)] if only_workers else found


def kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def _status(pid: int) -> list[bytes]:
    """Its state, its parent, and more."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _mark_failed(file: Path) -> None:
    with suppress(OSError, ValueError, TypeError):
        status = json.loads(file.read_bytes()) | {"status": "failed"}
        (partial := file.with_name(f".{file.name}.partial")).unlink(missing_ok=True)
        with partial.open("x") as new:
            print(json.dumps(status, indent=1), file=new)
        partial.replace(file)


def _serve(pid: int, tick: float, timeout: float, name: str, status_file: str) -> None:
    """Write a byte at each tick during which the run could have worked."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    os.set_blocking(1, False)
    silent, answer = 0.0, 0
    while silent < timeout + extra_seconds(timeout, answer) + _GRACE_SECONDS:
        time.sleep(tick)
        if os.getppid() != pid:
            return
        if _status(pid)[:1] in ([b"T"], [b"t"]):
            continue
        silent += tick
        if select.select([0], [], [], 0)[0] and (answers := os.read(0, 1 << 16)):
            silent, answer = 0.0, answers[-1]
        with suppress(OSError):
            os.write(1, b".")
    with suppress(OSError):
        problem = f"{name} has stalled: no progress for {timeout:g} s (stall_timeout)."
        outcome = "No Python code can run in it, so nothing more could be saved. It is killed."
        os.write(2, f"\n{problem} {outcome}\n".encode())
    show_stacks(pid, name)
    for worker in descendants(pid, only_workers=True):
        show_stacks(worker, f"A loader worker of {name.lower()}")
    if status_file and answer & LOCKED:
        _mark_failed(Path(status_file))
    kill([*descendants(pid), pid])


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
