"""Real child processes, forked from a server that has already imported PyTorch."""

import contextlib
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

TIMEOUT = 240

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.fork_server"])


class Child:
    def __init__(self, process, stem):
        self.process, self.pid, self._stem = process, process.pid, stem

    @property
    def stdout(self):
        return _text(self._stem.with_suffix(".out"))

    @property
    def stderr(self):
        return _text(self._stem.with_suffix(".err"))

    def wait(self, timeout=TIMEOUT):
        """The exit status, negative for a signal. A hang fails the test."""
        self.process.join(timeout)
        assert self.process.exitcode is not None, f"The child hangs.\n{self.stderr}"
        return self.process.exitcode

    def succeeds(self):
        assert self.wait() == 0, self.stderr
        return self

    def wait_for_output(self, text):
        wait_until(lambda: text in self.stdout or not self.process.is_alive())
        assert text in self.stdout, self.stderr


class Launcher:
    """Runs scripts in `folder`. A script is a name in `scripts`, or an absolute path."""

    def __init__(self, folder, scripts):
        self._folder, self.scripts = folder, scripts
        self._children = []

    def __call__(self, script, *arguments, env=None):
        """Run a script as `__main__` in a process group of its own."""
        stem = self._folder / f"child-{len(self._children)}"
        argv = [str(self.scripts / script), *map(str, arguments)]
        process = _context.Process(target=_main, args=(argv, stem, env or {}))
        process.start()
        self._children.append(Child(process, stem))
        return self._children[-1]

    def group(self, size, script, *arguments):
        """Start the processes of one job, with the variables that `torchrun` would set."""
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        return [self(script, *arguments, env={**shared, "RANK": rank}) for rank in range(size)]

    def job(self, size, script, *arguments):
        """Run a job to its end, and return what each process printed."""
        children = self.group(size, script, *arguments)
        statuses = [child.wait() for child in children]
        assert not any(statuses), "\n".join(child.stderr for child in children)
        return [child.stdout for child in children]

    def fresh(self, script, *arguments, env=None):
        """Run a script to its end in a new interpreter, and return what it printed.

        This is slow. It is for tests of what gets imported.
        """
        done = subprocess.run(
            [sys.executable, self.scripts / script, *map(str, arguments)],
            cwd=self._folder,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill_all()

    def kill_all(self):
        for child in self._children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.process.kill()
            child.process.join()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)


def _text(path):
    return path.read_text() if path.exists() else ""


def _main(argv, stem, env):
    os.setsid()
    os.chdir(stem.parent)
    os.environ.update({name: str(value) for name, value in env.items()})
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(stem.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).parent))
    runpy.run_path(argv[0], run_name="__main__")
