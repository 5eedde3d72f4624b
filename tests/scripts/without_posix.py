"""Trains, saves and resumes without the calls that Windows or macOS lack."""

import errno
import fcntl
import importlib
import os
import signal
import socket
import sys

# These choose their own calls by the platform as they load, so they must see the true one.
for name in ("filelock", "multiprocessing.connection", "numpy.testing", "torch._dynamo"):
    importlib.import_module(name)

LACKING = {
    os: "fork register_at_fork pread pwrite preadv pwritev sched_getaffinity memfd_create killpg "
    "getuid getpgid setsid sysconf statvfs fdatasync posix_fadvise major minor O_DIRECT "
    "O_DIRECTORY O_ACCMODE",
    signal: "pthread_sigmask pthread_kill alarm setitimer SIGKILL SIGUSR1 SIGALRM SIGHUP",
    socket: "AF_UNIX send_fds recv_fds",
}
plain_open, plain_fsync = os.open, os.fsync


def open_no_directory(path, *arguments, **options):
    if os.path.isdir(path):
        raise PermissionError(errno.EACCES, "Permission denied", path)
    return plain_open(path, *arguments, **options)


def sync_only_writable(descriptor):
    if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
        raise OSError(errno.EBADF, "Bad file descriptor")
    plain_fsync(descriptor)


def refuse_processes(event, arguments):
    assert event not in ("subprocess.Popen", "os.kill"), (event, arguments)


def refuse_moving_what_is_open(event, arguments):
    """Windows neither renames nor deletes a file that is open or mapped, nor its folder."""
    # filelock has chosen its calls for Linux.
    if event in ("os.rename", "os.remove") and "filelock" not in str(arguments[0]):
        with open("/proc/self/maps") as maps:
            held = [line.split(maxsplit=5)[-1].rstrip() for line in maps]
        held += [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]
        for path in map(os.path.abspath, arguments[: 2 if event == "os.rename" else 1]):
            if any(f"{each}/".startswith(f"{path}/") for each in held):
                raise PermissionError(errno.EACCES, "It is in use", path)


importlib.import_module("platform").platform()  # It asks a program, once.
for module, names in LACKING.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(("fcntl", "resource", "pwd", "grp", "termios")))
os.open, os.fsync, sys.platform = open_no_directory, sync_only_writable, "win32"
importlib.import_module("shutil")._use_fd_functions = False
sys.addaudithook(refuse_processes)
sys.addaudithook(refuse_moving_what_is_open)

import treadle  # noqa: E402

from tests.support import compare  # noqa: E402
from tests.support.models import noisy  # noqa: E402


def fit(directory, steps, resumes_at):
    treadle.seed(0)
    run, model = noisy(directory, keep=1, sinks=None)
    assert run.step == resumes_at
    run.fit(steps=steps, checkpoint=treadle.every(steps=2))
    return model


whole = fit("whole", 8, resumes_at=0)
fit("broken", 4, resumes_at=0)
os.link("broken/metrics.jsonl", "backup")  # A shared history is replaced before it grows.
compare.assert_same_weights(fit("broken", 8, resumes_at=4), whole)
print("resumed")
