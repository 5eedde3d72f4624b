"""Naming a process so that a later one on the same machine can tell whether it has ended."""

import hashlib
import os
import platform
import re
from pathlib import Path

_ID = re.compile(r"(?P<machine>[0-9a-f]{16})-(?P<pid>[1-9]\d{0,8})-(?P<start>\d+)")


def own_id() -> str:
    return f"{_machine()}-{os.getpid()}-{_start(os.getpid()) or 0}"


def is_alive(process_id: str) -> bool | None:
    """None if the process is not of this machine, or there is no telling."""
    found = _ID.fullmatch(process_id)
    if found is None or found["machine"] != _machine() or os.name != "posix":
        return None
    try:
        os.kill(int(found["pid"]), 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # It exists, and is another user's.
    # A process's number is used again, but not with the same time of starting.
    return _start(int(found["pid"])) in (None, found["start"])


def _machine() -> str:
    """Equal where process numbers mean the same: not after a reboot, nor in another container."""
    try:
        scope = Path("/proc/sys/kernel/random/boot_id").read_text()
        scope += os.readlink("/proc/self/ns/pid")
    except OSError:
        scope = ""
    return hashlib.sha256(f"{platform.node()} {scope}".encode()).hexdigest()[:16]


def _start(pid: int) -> str | None:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return "ended" if state in (b"Z", b"X") else fields[18].decode()
